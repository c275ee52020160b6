"""The rows that each stage of a run trains on: its own, text to replay, and copies with no image."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.data.captions import captions_from
from zoo.data.composing import composed_rows
from zoo.data.rows import Row, read_rows, rows_digest, write_rows
from zoo.data.splits import Splits, apart_from, sample, seen_keys
from zoo.files import digest_of
from zoo.plugins import InputError
from zoo.plugins.errors import error_context
from zoo.plugins.manager import part
from zoo.plugins.redaction import redacted
from zoo.registry.datasets import Teacher
from zoo.registry.recipes import Settings
from zoo.store import Artifact
from zoo.training.applicability import REPLAY_CAPS, by_key, refuse_unused, unused_by_rows
from zoo.training.config import RunConfig
from zoo.training.reference_lm import DIGITS
from zoo.training.sampler import capped
from zoo.training.stages import Stage
from zoo.training.teaching import Source

BOILERPLATE_IMAGES = 5
"""A state that comes with this many different images gives nothing away about any of them."""


class StageData:
    """The rows of a run's stages. `replay`, `labelled` and `rows` each hold one list for each stage."""

    def __init__(self, config: RunConfig, splits: Splits) -> None:
        self.config, self.splits = config, splits

    @cached_property
    def replay(self) -> list[list[Row]]:
        """All the text rows that a stage may mix in."""

        def is_used(stage: Stage) -> bool:
            is_kept = self.config.uses_own_data or "replay" in stage.given
            return is_kept and bool(stage.settings.replay) and stage.settings.objective == "decide"

        return [
            self._outside(stage.settings.replay) if is_used(stage) else [] for stage in self.config.stages
        ]

    @cached_property
    def labelled(self) -> list[list[Row]]:
        return [self._labelled(*pair) for pair in zip(self.config.stages, self.replay, strict=True)]

    @cached_property
    def rows(self) -> list[list[Row]]:
        """The labelled rows with their teachers, and any copies with no image."""
        return [_taught(*pair) for pair in zip(self.config.stages, self.labelled, strict=True)]

    @cached_property
    def stages(self) -> list[Stage]:
        """The stages, with the keys that their rows leave unused."""
        config, stages = self.config, []
        has_projector = config.start_has_graft
        has_graft = has_projector or bool(config.vision and config.vision.entry.source)
        for stage, labelled, rows in zip(config.stages, self.labelled, self.rows, strict=True):
            unused = by_key(unused_by_rows(stage.settings, rows, has_graft, not has_projector))
            if not has_projector and config.has_text_side and any(row.images for row in rows):
                unused.pop("projector_start", None)  # it is fitted to that, whatever the rows say
            if all(row.images for row in labelled):
                unused |= dict.fromkeys(REPLAY_CAPS, "there are no text rows to cap")
            has_projector |= any(row.images for row in rows)
            stages.append(replace(stage, unused=unused | stage.unused))
        return stages

    def describe(self) -> dict[str, Any]:
        """Return the exact recipe as it applies to these rows."""
        return self.config.describe(self.stages)

    def check(self) -> None:
        """Refuse a run whose rows do not suit its model, its teachers or the user's settings."""
        self._check_images()
        for stage, rows in zip(self.stages, self.labelled, strict=True):
            self._check_teacher(stage, rows)
        refuse_unused(self.stages)

    def _check_teacher(self, stage: Stage, rows: list[Row]) -> None:
        settings = stage.settings
        if settings.teacher:
            asked = [row for row in rows if row.question.type in settings.teacher_types]
            if not Source(settings.teacher, self.config.registry).can_answer_any(asked):
                raise InputError(
                    f"the teacher {redacted(settings.teacher)} has no answer for any training row of type "
                    f"{' or '.join(settings.teacher_types) or '(none)'}. A file must hold the same rows, with targets; "
                    "an untrained base skips images"
                )
        weights = [key for key in ("teacher_weight", "teacher_mix") if getattr(settings, key)]
        if (
            stage.expects_teacher
            and weights
            and "teacher_weight" in stage.unused
            and settings.objective == "decide"
        ):
            without = " ".join(f"--set {key}=0" for key in weights)
            raise InputError(
                f"recipe {self.config.recipe!r} learns from a teacher, and these rows have none. Give one with "
                f"`--set teacher=MODEL` (a base, a trained model, or a file from `zoo teach`), "
                f"or go without with `{without}`"
            )

    def _check_images(self) -> None:
        config, trained = self.config, [row for rows in self.labelled for row in rows if row.images]
        pictured = trained or [row for row in self.splits.held_out if row.images]
        if pictured and not config.vision and not config.start_has_graft:
            raise InputError(
                f"row {pictured[0].id} has images, and {config.base.name} reads text only; "
                "give it a vision adapter from `zoo list vision`"
            )
        if config.vision and config.vision.entry.source and not trained:
            raise InputError(
                f"the graft {config.vision.name} needs training rows with images, and there are none"
            )
        if (
            config.vision
            and config.vision.entry.source
            and part("method", config.first_settings.method).is_frozen
        ):
            first = next(
                s for s, rows in zip(self.stages, self.labelled, strict=True) if any(r.images for r in rows)
            )
            is_fitted = first.settings.projector_start == "fitted" and "projector_start" not in first.unused
            if first.settings.objective == "decide" and not is_fitted:
                raise InputError(
                    f"the projector of {config.vision.name} would stay random: it is not fitted to these rows (see "
                    f"`projector_start`), and the method {config.first_settings.method!r} does not train it"
                )

    def _outside(self, names: Sequence[str], are_captions: bool = False) -> list[Row]:
        """Read rows from outside the run's own data, leaving out any that are related to an evaluated row."""
        return apart_from(self.config.read(names, are_captions), seen_keys(self.splits.held_out))

    def _labelled(self, stage: Stage, replay: list[Row]) -> list[Row]:
        config, settings, is_caption = self.config, stage.settings, stage.settings.objective == "caption"
        if stage.keeps_data or (config.uses_own_data and settings.data not in ([], config.data)):
            rows = self._outside(settings.data, is_caption)
        else:
            rows = captions_from(self.splits.train) if is_caption else self.splits.train
        rows = capped(rows, settings.max_rows, settings.layout)
        if settings.composed_rows:
            with error_context(f"`composed_rows` of stage {stage.name!r}"):
                composed = _composed(rows, settings.composed_rows)
            rows = composed + [row for row in rows if not (row.images and settings.composed_only)]
        rows = rows + replay
        if not rows:
            raise InputError(f"stage {stage.name!r} has no {'captions' if is_caption else 'training rows'}")
        pictured = [row for row in rows if row.images]
        return pictured + replayed([row for row in rows if not row.images], settings) if pictured else rows


def _composed(rows: list[Row], count: int) -> list[Row]:
    """Rows of place and number from the photos of these rows. They are stored, and their pictures with them."""

    def compose(folder: Path) -> None:
        write_rows(folder / "rows.jsonl", composed_rows(rows, count, folder / "images"))

    step = Artifact.of("data", composed=count, rows=rows_digest(rows))
    step.run(compose)
    return read_rows(step.folder / "rows.jsonl")


def _taught(stage: Stage, rows: list[Row]) -> list[Row]:
    settings = stage.settings
    if settings.objective == "caption":
        return rows
    if not settings.teacher_weight and not settings.teacher_mix:
        rows = [replace(r, teacher=None, teachers=()) if r.teacher or r.teachers else r for r in rows]
    elif settings.teacher:
        teacher = Teacher(
            model=settings.teacher, types=tuple(settings.teacher_types), agree=settings.teacher_agree
        )
        rows = [replace(row, teachers=(*row.teachers, teacher)) for row in rows]
    return rows + blind_copies(rows, settings)


def replayed(text_rows: Sequence[Row], settings: Settings) -> list[Row]:
    """Pick at most `replay_rows` text rows. When the label mixes in a teacher, rows that have one come first."""
    rows = sample(text_rows, None)
    if settings.teacher_mix:
        rows.sort(key=lambda row: not row.is_taught)
    if settings.replay_noul_rows is None:
        return rows[: settings.replay_rows]
    nouls = [row for row in rows if row.question.type == "noul"][: settings.replay_noul_rows]
    return (nouls + [row for row in rows if row.question.type != "noul"])[: settings.replay_rows]


def blind_copies(rows: Sequence[Row], settings: Settings) -> list[Row]:
    """Make copies that teach the model not to be sure about an image that it cannot see.

    An even target is right only if the state gives nothing away: it is empty, or the same for many images.
    """
    images_of_state = defaultdict(set)
    for row in rows:
        images_of_state[digest_of(row.state)].add(tuple(row.image_digests))
    copies = []
    for row in rows:
        if not row.images or int(digest_of(["blind", row.key])[:8], 16) >= settings.blind_share * 16**8:
            continue
        copy, options = replace(row, images=(), teacher=None, teachers=()), len(row.question.names)
        if settings.blind_target == "anchor":
            copies += [replace(copy, kl_only=True)] if options <= len(DIGITS) else []
        elif not row.state or len(images_of_state[digest_of(row.state)]) >= BOILERPLATE_IMAGES:
            copies.append(replace(copy, target=(1 / options,) * options))
    return copies
