"""Everything besides weights that decides a model's answers. A package stores it as `zoo.json`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveFloat, field_serializer

from zoo.data.tables.schema import TableSchema
from zoo.files import check_format
from zoo.plugins.errors import InputError
from zoo.plugins.questions import Question
from zoo.plugins.specs import Frozen, HeadSpec, Kind, PromptSpec
from zoo.registry.bases import Pinned
from zoo.registry.fields import validated

PACKAGE_FORMAT = 2
MANIFEST, TOKENIZER = "zoo.json", "tokenizer.json"
LARGEST_ERROR = {"fp32": 0.001, "bf16": 0.02, "fp16": 0.02, "int8": 0.05}
"""The most that a precision may move any probability from its value in fp32. docs/speed.md gives the reasons."""


class VisionSpec(Frozen):
    name: str
    plugin: str
    tower: Pinned | None
    """None for the base's own. Its options hold the preprocessing."""
    max_pixels: int | None
    max_side: int | None = None
    has_projector: bool = False


class Agreement(Frozen):
    """An agreement records how a precision's probabilities compare with those of fp32, on sample rows."""

    rows: NonNegativeInt
    changed: NonNegativeInt
    """The number of rows whose likeliest option is another. Ties flip at any rounding, so it is only reported."""
    largest_difference: float | None = None
    """The largest error of any probability. It is None if the precision gave NaN, or if no row was tried."""
    temperature_factors: dict[Kind, PositiveFloat] = {}

    def passes(self, dtype: str) -> bool:
        if self.largest_difference is None:
            return not self.changed and (self.rows > 0 or dtype == "int8")  # int8 with no rows is on trial
        return self.largest_difference <= LARGEST_ERROR[dtype]

    def finding(self, dtype: str) -> str:
        """What was measured, as a clause."""
        if self.largest_difference is None:
            return f"{dtype} gave NaN or infinity" if self.changed else f"{dtype} was tried on no rows"
        return (
            f"{dtype} moved a probability by up to {self.largest_difference:.3f} on {self.rows} rows, "
            f"and {LARGEST_ERROR[dtype]} is allowed"
        )


class Spec(Frozen):
    format: int = PACKAGE_FORMAT
    base: Pinned
    layers: int
    final_norm: bool
    method: str = "lora"
    """What was trained, and so what the package stores of the torso."""
    merged: bool = False
    """Whether the base's weights already hold the update, so that there is no adapter."""
    untrained: bool = False
    """Whether it is a pretrained base as it stands, whose weights have seen none of the user's rows."""
    prompt: PromptSpec
    head: HeadSpec
    vision: VisionSpec | None = None
    start: str | None = None
    """Names the first weights. Heads can be averaged only if they grew from the same ones."""
    ordinal_smoothing: float = 0.0
    temperatures: dict[Kind, PositiveFloat] = {}
    image_temperatures: dict[Kind, PositiveFloat] = {}
    questions: dict[str, dict[str, Any]] = {}
    """Asked when a request has none."""
    table: TableSchema | None = None
    """If it learned from a table: the columns that it reads, and its owner's own values for each answer."""
    thresholds: dict[str, float] = {}
    """The top probability from which an answer can be trusted, by a stored question's name or, for a question
    that was evaluated but is not stored, by its `question_key`."""
    accuracy: float | None = None
    """The accuracy that was wanted of the answers that reach a threshold. Format 1 did not record it."""
    precisions: dict[str, Agreement] = {}
    """The check of each precision against fp32."""

    @field_serializer("format")
    def _written_format(self, _: int) -> int:
        """A spec that was read from an older format is written with this format's keys."""
        return PACKAGE_FORMAT

    @property
    def is_uncalibrated(self) -> bool:
        """Whether it is untrained, and has not been finalized on any rows either."""
        return self.untrained and self.accuracy is None

    def asking(self, table: TableSchema | None) -> Self:
        """The same with a table's columns and questions, if it is untrained and has no questions yet."""
        if table is None or self.questions or not self.untrained:
            return self
        return self.model_copy(update={"table": table, "questions": table.questions})

    def temperature(self, kind: Kind, has_images: bool, dtype: str = "fp32") -> float:
        for_text, check = self.temperatures.get(kind, 1.0), self.precisions.get(dtype)
        factor = check.temperature_factors.get(kind, 1.0) if check else 1.0
        return factor * (self.image_temperatures.get(kind, for_text) if has_images else for_text)

    def needs_review(self, name: str, question: Question, top_probability: float) -> bool:
        """Whether an answer falls short of its question's threshold. With no threshold, every answer does."""
        threshold = self.threshold(name, question)
        return threshold is None or not top_probability >= threshold

    def threshold(self, name: str, question: Question) -> float | None:
        """The threshold of a question as it was evaluated, whatever `name` a request gives it."""
        return self.thresholds.get(self.threshold_key(name, question)) if self.thresholds else None

    def threshold_key(self, name: str, question: Question) -> str:
        """The name under which a question is stored, or else its `question_key`."""
        asked = question.dump()
        if self.questions.get(name) == asked:
            return name
        stored = (stored_name for stored_name, raw in self.questions.items() if raw == asked)
        return next(stored, None) or question_key(question)

    @property
    def checkpoints(self) -> dict[str, Pinned]:
        """The base and any grafted tower, by the folder that each has when it travels inside a package."""
        tower = self.vision and self.vision.tower
        return {"base": self.base, **({"tower": tower} if tower else {})}

    def with_files(self, change: Callable[[Pinned], Pinned]) -> Self:
        """The same, with `change` made to each of the `checkpoints`."""
        vision = self.vision
        if vision and vision.tower:
            vision = vision.model_copy(update={"tower": change(vision.tower)})
        return self.model_copy(update={"base": change(self.base), "vision": vision})


def question_key(question: Question) -> str:
    """A question's key in `Spec.thresholds`. The order of a choice's options does not change it."""
    return f"sha256:{question.key[:32]}"


def read_spec(folder: Path) -> Spec:
    path = folder / MANIFEST
    try:
        raw = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
    check_format(raw.get("format"), PACKAGE_FORMAT, path)

    def found(files: Pinned) -> Pinned:
        is_inside = files.source.startswith("./")
        return moved(files, (folder / files.source).resolve()) if is_inside else files

    return validated(Spec, raw, str(path)).with_files(found)


def moved(files: Pinned, source: Path | str) -> Pinned:
    return files.model_copy(update={"source": str(source)})
