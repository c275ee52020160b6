"""Recipes: training settings, in ordered stages."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
)

from zoo.plugins.specs import KINDS, Kind
from zoo.registry.fields import Entry, Ref, Refs, validated

Share = Annotated[float, Field(ge=0, lt=1)]

ARCHITECTURE = (
    *("method", "layout", "readout", "final_norm", "window", "head", "head_dim", "head_start"),
    *("lora_rank", "lora_alpha", "lora_layers", "train_embeddings", "init_seed"),
)
"""The keys that only a stage which starts from a base reads; a later one keeps its start's."""
EXCLUSIVE = (("epochs", "max_steps"), ("rows_per_step", "tokens_per_step"))
"""Pairs of keys that say one thing in two ways. Setting one clears the other from earlier layers."""


class Settings(Entry):
    """Every key of a recipe. The defaults are those of `quick`."""

    data: Refs = Field(
        default=[], description="Datasets or files; `--data` and a bake-off's `train` replace them"
    )
    max_rows: PositiveInt | None = Field(default=None, description="Cap on training rows, after splitting")
    epochs: PositiveFloat | None = Field(
        default=None, description="Passes over the rows; unset, more for fewer rows"
    )
    max_steps: PositiveInt | None = Field(
        default=None, description="Exactly this many steps, repeating rows if need be"
    )
    rows_per_step: PositiveInt = Field(default=16, description="Rows in each optimiser step")
    tokens_per_step: PositiveInt | None = Field(default=None, description="Size steps in tokens, not rows")

    layers: PositiveInt | None = Field(
        default=None, description="Keep this many layers; a built-in recipe keeps all if the base has fewer"
    )
    method: str = Field(
        default="lora", description="What trains: `lora`, `head`, `full`, or a plugin's method"
    )
    layout: str = Field(default="compact", description="How a prompt is written")
    readout: Literal["auto", "last", "mean"] = Field(
        default="auto", description="`auto` asks the base's plugin"
    )
    final_norm: bool = Field(default=True, description="Read states after the torso's final norm")
    window: PositiveInt | None = Field(default=None, description="Longest prompt, if shorter than the base's")
    head: str = Field(default="pointer", description="How options are compared with the query")
    head_dim: PositiveInt = Field(default=256, description="Width of the pointer head")
    head_start: Literal["tied", "random"] = Field(
        default="tied", description="`tied` starts the head as a similarity"
    )
    head_dropout: Share = Field(default=0.0, description="Dropout on the head's inputs")
    lora_rank: PositiveInt = Field(default=16, description="Rank of the adapter")
    lora_alpha: PositiveFloat = Field(default=32, description="The update is scaled by alpha / rank")
    lora_layers: PositiveInt | None = Field(
        default=None, description="Adapt only the last layers, which saves backward work"
    )
    lora_dropout: Share = Field(default=0.0, description="Dropout on the adapter's input")
    train_embeddings: bool = Field(
        default=True, description="With method `full`, whether the table of token embeddings trains too"
    )
    init_seed: NonNegativeInt | None = Field(
        default=None, description="Seeds the first weights; unset, the run's seed"
    )
    members: PositiveInt = Field(
        default=1, description="Train this many from one start and average them into a soup"
    )

    lr: PositiveFloat | None = Field(
        default=None, description="Peak rate of the adapter; unset, by the plugin or the width"
    )
    head_lr: PositiveFloat | None = Field(
        default=None, description="Peak rate of the head; unset, `lr`, or else by width"
    )
    weight_decay: NonNegativeFloat = Field(default=0.01, description="On the head's matrices only")
    warmup: Share = Field(default=0.06, description="Share of steps before the cosine decay")
    checkpointing: bool | None = Field(
        default=None, description="Recompute activations; unset, when memory needs it"
    )

    shuffle_options: bool = Field(
        default=True, description="Show yes/no and choice options in a new order each time"
    )
    reverse_levels: Share = Field(default=0.0, description="Chance that score levels are shown highest first")
    ordinal_smoothing: Share = Field(
        default=0.0, description="Share of a score's target moved to its neighbours"
    )
    balance: bool = Field(
        default=False, description="Weight rows so that each class of a question counts alike"
    )
    brier_weight: NonNegativeFloat = Field(default=0.0, description="Weight of the Brier term")
    anchor_weight: NonNegativeFloat = Field(
        default=0.0, description="Weight of KL to the frozen base's own answer"
    )
    anchor_skip: list[Kind] = Field(default=[], description="Question types that get no anchor")
    kl_only_weight: NonNegativeFloat = Field(default=1.0, description="The anchor's weight on KL-only rows")
    teacher_weight: NonNegativeFloat = Field(
        default=1.0, description="Weight of KL to the targets that rows carry"
    )
    teacher: Ref | None = Field(
        default=None, description="A file from `zoo teach`, or a model to label the rows"
    )
    teacher_types: list[Kind] = Field(
        default=list(KINDS), description="Question types that `teacher` is used for"
    )
    teacher_agree: bool = Field(
        default=False, description="Use `teacher` only where it agrees with the label"
    )
    teacher_mix: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.0, description="The teacher's share in the label"
    )
    loss_mean: Literal["term", "row"] = Field(
        default="term", description="Average each term over its own rows, or over all"
    )

    vision: str | None = Field(default=None, description="The vision entry, unless the arm names one")
    max_pixels: PositiveInt = Field(default=400_000, description="Larger images are shrunk to this area")
    objective: Literal["decide", "caption"] = Field(
        default="decide", description="`caption` trains the projector alone"
    )
    projector_lr: PositiveFloat | None = Field(
        default=None, description="Peak rate of the projector; unset, 1e-5 once aligned"
    )
    projector_start: Literal["fitted", "random"] = Field(
        default="fitted", description="`fitted`: solved from the tower's text side and the rows"
    )
    composed_rows: NonNegativeInt = Field(
        default=0, description="Rows of place and number to add, composed from the training photos"
    )
    composed_only: bool = Field(default=False, description="Train on those in place of the photos' own rows")
    blind_share: Share = Field(default=0.15, description="Share of image rows that get a copy with no image")
    blind_target: Literal["uniform", "anchor"] = Field(
        default="uniform", description="What such a copy is trained toward"
    )
    replay: Refs = Field(
        default=[], description="Text rows to mix in, so that an image stage does not forget text"
    )
    replay_rows: PositiveInt | None = Field(
        default=None, description="Cap on a stage's text rows, if it has image rows"
    )
    replay_noul_rows: PositiveInt | None = Field(default=None, description="How many of those are yes/no")


class Stage(Settings):
    """Keys that a stage leaves out come from its recipe."""

    name: str | None = None
    """By which `--set NAME.KEY=VALUE` reaches it. Unset: its recipe's."""
    start: Ref | None = Field(default=None, alias="from")
    """`base`, or a model. Unset: the stage before, or the base for the first."""
    recipe: str | None = None
    """Stands for all the stages of another recipe, with this stage's keys over theirs."""


class RecipeEntry(Settings):
    description: str = ""
    """Shown by `zoo list` and `zoo show`."""
    start: Ref | None = Field(default=None, alias="from")
    """`base`, or a model for the first stage to continue."""
    stages: list[Stage] = []
    """In order. With none, the recipe is one stage."""


def _check_overrides(raw: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    stages = {key: value for key, value in raw.items() if isinstance(value, dict)}
    shared = {key: value for key, value in raw.items() if key not in stages}
    checked = validated(Override, shared, context=info.context).dump()
    return checked | {
        key: validated(Override, keys, key, info.context).dump() for key, keys in stages.items()
    }


class Override(Settings):
    start: Ref | None = Field(default=None, alias="from")


Overrides = Annotated[dict[str, Any], AfterValidator(_check_overrides)]
"""Recipe keys for every stage; a table under a stage's name holds keys for that stage alone."""


def displaced_by(keys: Iterable[str]) -> set[str]:
    """Return the keys of earlier layers that these keys replace: themselves, and their exclusive partners."""
    keys = set(keys)
    return keys.union(*(pair for pair in EXCLUSIVE if keys.intersection(pair)))


def merge_overrides(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Merge two layers of overrides. A later key for every stage also replaces an earlier one for one stage."""
    displaced = displaced_by(key for key, value in later.items() if not isinstance(value, dict))

    def surviving(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key not in displaced}

    merged = {k: surviving(v) if isinstance(v, dict) else v for k, v in surviving(earlier).items()}
    for key, value in later.items():
        is_stage = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_overrides(merged[key], value) if is_stage else value
    return merged
