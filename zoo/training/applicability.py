"""Which settings can apply to a stage.

A key that cannot apply is refused if the user set it. If it is only a default, it yields, and the package's
record shows null for it. `unused_by_plan` needs only the base and the recipe; `unused_by_rows` needs the rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from zoo.data.rows import Row
from zoo.plugins import InputError
from zoo.plugins.manager import part, plugin
from zoo.plugins.questions import TYPES
from zoo.registry.recipes import EXCLUSIVE, Settings
from zoo.training.projector_init import MIN_EXAMPLES, can_fit
from zoo.training.reference_lm import DIGITS
from zoo.training.stages import Stage

Reasons = Iterator[tuple[Sequence[str], str]]
"""Groups of keys that cannot apply, each with the reason."""

CAPTION_KEYS = {
    *(
        "objective",
        "data",
        "max_rows",
        "epochs",
        "max_steps",
        "rows_per_step",
        "tokens_per_step",
        "init_seed",
    ),
    *(
        "layout",
        "window",
        "lr",
        "warmup",
        "checkpointing",
        "vision",
        "max_pixels",
        "projector_lr",
        "projector_start",
    ),
}
"""All that a `caption` stage reads."""
ANCHOR_KEYS = ("anchor_weight", "anchor_skip", "kl_only_weight")
TEACHER_FILTERS = ("teacher_types", "teacher_agree")
BLIND_KEYS = ("blind_share", "blind_target")
REPLAY_CAPS = ("replay_rows", "replay_noul_rows")


def by_key(reasons: Reasons) -> dict[str, str]:
    """Give each key its first reason."""
    return {key: reason for keys, reason in reversed(list(reasons)) for key in keys}


def refuse_unused(stages: Sequence[Stage]) -> None:
    """Refuse any setting of the user's that applies to none of the stages that it reaches."""
    applied = {label for stage in stages for key, label in stage.given.items() if key not in stage.unused}
    for stage in stages:
        for key, label in stage.given.items():
            if label not in applied and not _is_off(key, getattr(stage.settings, key)):
                reasons = dict.fromkeys(s.unused[key] for s in stages if s.given.get(key) == label)
                raise InputError(f"{label} cannot apply: {'; and later, '.join(reasons)}. Leave it out.")


def _is_off(key: str, value: Any) -> bool:
    """Tell whether a value only undoes a recipe's, or goes without a teacher. The user then has what they asked."""
    return not value and (key == "teacher_weight" or value == Settings.model_fields[key].default)


def unused_by_plan(settings: Settings, base: str, is_encoder: bool, has_vision: bool) -> Reasons:
    if settings.objective == "caption":
        yield list(Settings.model_fields.keys() - CAPTION_KEYS), "a `caption` stage trains only a projector"
        if settings.projector_lr or settings.projector_start == "fitted":
            yield ["lr"], "a `caption` stage trains only a projector, whose rate is `projector_lr`"
    for usual, winner in EXCLUSIVE:
        if getattr(settings, winner):
            yield [usual], f"`{winner}` is set too, and the two exclude each other"
    if settings.objective == "decide":
        yield from _unread_by_parts(settings, has_vision)
    if is_encoder:
        no_anchor = f"{base} is an encoder, with no answers of its own to anchor to"
        yield ANCHOR_KEYS, no_anchor
        if settings.blind_target == "anchor":
            yield BLIND_KEYS, f'`blind_target` is "anchor", and {no_anchor}'
    if not has_vision:
        yield ["max_pixels"], f"{base} reads text only, and no `vision` is named"
    if not settings.teacher_weight and not settings.teacher_mix:
        yield ["teacher", *TEACHER_FILTERS], "`teacher_weight` and `teacher_mix` are both 0"
    if not settings.teacher:
        yield TEACHER_FILTERS, "no `teacher` is named"
    if not settings.composed_rows:
        yield ["composed_only"], "`composed_rows` is 0"
    if not settings.blind_share:
        yield ["blind_target"], "`blind_share` is 0"


def _unread_by_parts(settings: Settings, has_vision: bool) -> Reasons:
    """A part lists the keys that it reads, of those that some built-in part of its kind does not."""
    for kind in ("method", "layout", "head"):
        name = getattr(settings, kind)
        particular = {key for other in plugin("parts").ask(f"{kind}s").values() for key in other.keys}
        yield sorted(particular - set(part(kind, name).keys)), f"the {kind} {name!r} does not read it"
    if part("method", settings.method).is_frozen:
        frozen = f"the method {settings.method!r} trains only the head"
        yield ["checkpointing", "projector_lr"], frozen
        if settings.head_lr:
            yield ["lr"], f"{frozen}, whose rate is `head_lr`"
    if settings.head == "prototype" and settings.method in ("head", "full") and not has_vision:
        yield ["init_seed"], "this head and method start from no random weights"


def unused_by_rows(settings: Settings, rows: Sequence[Row], has_graft: bool, is_new_graft: bool) -> Reasons:
    """`rows` are all that the stage trains on. `is_new_graft`: no earlier stage or start has made a projector."""
    kinds, pictured = {row.question.type for row in rows}, [row for row in rows if row.images]
    if not pictured:
        yield [*BLIND_KEYS, *REPLAY_CAPS, "projector_lr", "projector_start"], "no training row has an image"
    if not has_graft:
        yield ["projector_lr", "projector_start"], "only a graft has a projector, and this model has none"
    if not is_new_graft:
        yield ["projector_start"], "the projector comes from the start, or from an earlier stage"
    if settings.projector_start == "fitted" and not can_fit(rows):
        yield (
            ["projector_start"],
            f"fitting needs {MIN_EXAMPLES} rows whose right answers describe their image",
        )
    if not any(TYPES[kind].is_ordered for kind in kinds):
        yield ["reverse_levels", "ordinal_smoothing"], "no training row asks for a score"
    if kinds and all(TYPES[kind].is_ordered for kind in kinds):
        yield ["shuffle_options"], "every training row asks for a score, and levels are never shuffled"
    is_taught = any(row.is_taught for row in rows)
    if not is_taught:
        yield (
            ["teacher_weight", "teacher_mix"],
            "no training row has a teacher's targets, and `teacher` gives none",
        )

    short = [row for row in rows if len(row.question.names) <= len(DIGITS)]
    pulled = [row for row in short if (settings.kl_only_weight if row.kl_only else settings.anchor_weight)]
    anchored = {row.kl_only for row in short if row.question.type not in settings.anchor_skip}
    limits = f"at most {len(DIGITS)} options, and a type that is not in `anchor_skip`"
    if False not in anchored:
        yield ["anchor_weight"], f"no labelled training row has {limits}"
    if True not in anchored:
        yield ["kl_only_weight"], f"no training row is `kl_only` with {limits}"
    if not any(row.question.type in settings.anchor_skip for row in pulled):
        yield ["anchor_skip"], "no training row of those types would have an anchor"
    if not (pulled or is_taught or settings.balance or any(row.kl_only or row.weight != 1 for row in rows)):
        yield ["loss_mean"], "the loss has one term, in which every row counts alike"
