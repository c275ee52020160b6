"""Dataset entries."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from zoo.kinds import KINDS, Kind
from zoo.plugins.errors import InputError
from zoo.registry.fields import Entry, Ref, Refs

SPLITS = ("train", "calibration", "selection", "test", "unseen")


class Teacher(Entry):
    model: Ref
    types: tuple[Kind, ...] = KINDS
    agree: bool = False


class Parts(Entry):
    """For each split: files, or other datasets."""

    train: Refs = []
    calibration: Refs = []
    selection: Refs = []
    test: Refs = []
    unseen: Refs = []

    @property
    def parts(self) -> dict[str, Sequence[str]]:
        return {split: getattr(self, split) for split in SPLITS if getattr(self, split)}


class DatasetEntry(Parts):
    generator: Literal["starter"] | None = None
    max_rows_per_family: PositiveInt | None = None
    max_options: PositiveInt | None = None
    teachers: list[Teacher] = []
    license: str | None = None
    description: str = ""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.parts) + bool(self.generator) != 1:
            raise InputError("a dataset needs either files (`train`, `test`, ...) or a `generator`")
        return self
