"""A course: one base taken through one recipe. Planning one checks everything, and reads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from zoo.data.datasets import read_parts
from zoo.data.rows import Row
from zoo.data.splits import Splits, apart_from, sample, seen_marks
from zoo.model.adapter import is_linear
from zoo.model.network import build_torso
from zoo.packages.loading import Model, find_model
from zoo.plugins import InputError
from zoo.plugins.checkpoint import quiet_transformers
from zoo.registry import Registry
from zoo.registry.bases import NamedBase
from zoo.registry.datasets import Teacher
from zoo.registry.schema import Shape
from zoo.training.stages import FROM_BASE, Stage, resolve_recipe
from zoo.training.teaching import Source


def shape_of(base: NamedBase) -> Shape:
    """From the registry entry, or else from the config alone."""
    if base.entry.shape:
        return base.entry.shape
    import torch

    with quiet_transformers():
        torso = build_torso(base.plugin, base.unpinned, None, torch.float32)
    return Shape(
        layers=len(torso.layers),
        width=torso.width,
        parameters=sum(parameter.numel() for parameter in torso.model.parameters()),
        linear_parameters=sum(
            module.weight.numel() for module in torso.layers.modules() if is_linear(module)
        ),
    )


@dataclass
class Course:
    base: NamedBase
    recipe: str
    stages: list[Stage]
    overrides: dict[str, Any]
    registry: Registry
    exact_layers: int | None = None
    uses_own_data: bool = False
    """True when the run names no data, so that each stage keeps the recipe's."""

    @classmethod
    def plan(
        cls,
        base: str,
        recipe: str,
        overrides: dict[str, Any],
        registry: Registry,
        layers: int | None = None,
        has_data: bool = True,
    ) -> "Course":
        stages = resolve_recipe(recipe, registry, overrides)
        course = cls(
            NamedBase.find(base, registry), recipe, stages, overrides, registry, layers, not has_data
        )
        course.base.options  # noqa: B018 (reading them checks them)
        if layers and layers > course.shape.layers:
            raise InputError(
                f"{course.base.name} has {course.shape.layers} layers, so {layers} cannot be kept"
            )
        for stage in stages:
            if stage.settings.teacher:
                Source(stage.settings.teacher, registry)
        if not has_data and not course.data:
            raise InputError(f"recipe {recipe!r} has no data of its own, so training data must be given")
        if course.start:
            course._check_start(course.start)
        return course

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.base)

    @cached_property
    def start(self) -> Model | None:
        start = self.stages[0].start
        return None if start in (None, FROM_BASE) else find_model(str(start), self.registry)

    def _check_start(self, start: Model) -> None:
        spec = start.weights.spec
        if not spec.merged and spec.base.source != self.base.entry.source:
            raise InputError(
                f"{start.name} was trained on {spec.base.source}, not on {self.base.entry.source}"
            )
        if spec.merged:
            raise InputError(f"{start.name} is merged into its base; start from a model that has an adapter")
        if self.exact_layers not in (None, spec.layers):
            raise InputError(
                f"{start.name} has {spec.layers} layers, so a stage from it cannot have {self.exact_layers}"
            )

    @property
    def layers(self) -> int:
        if self.start:
            return self.start.weights.spec.layers
        return self.exact_layers or min(
            self.stages[0].settings.layers or self.shape.layers, self.shape.layers
        )

    @property
    def data(self) -> list[str]:
        """The recipe's own data: that of its last stage."""
        return self.stages[-1].settings.data

    def own_data(self, stage: Stage) -> Sequence[str] | None:
        """The data that a stage reads in place of the run's training rows, if any."""
        if self.uses_own_data:
            return stage.settings.data if stage.settings.data not in ([], self.data) else None
        return stage.settings.data if stage.keeps_data else None

    def rows(self, stage: Stage, splits: Splits) -> list[Row]:
        """What a stage trains on. No stage sees a row that is related to an evaluated one."""
        rows, settings = splits.train, stage.settings
        if own := self.own_data(stage):
            rows = apart_from(read_parts({"train": own}, self.registry)["train"], seen_marks(splits.held_out))
        rows = sample(rows, settings.max_rows)
        if not rows:
            raise InputError(f"stage {stage.name!r} has no training rows")
        if pictured := next((row for row in rows if row.images), None):
            raise InputError(f"row {pictured.id} has images, and {self.base.name} reads text only")
        if not settings.teacher_weight:
            return [replace(r, teacher=None, teachers=()) if r.teacher or r.teachers else r for r in rows]
        if settings.teacher:
            teacher = Teacher(
                model=settings.teacher, types=tuple(settings.teacher_types), agree=settings.teacher_agree
            )
            return [replace(row, teachers=(*row.teachers, teacher)) for row in rows]
        return rows

    def describe(self) -> dict[str, Any]:
        """The exact recipe, for a package. Files are named without their folders."""
        stages = []
        for stage in self.stages:
            settings = stage.settings.model_dump(mode="json", exclude={"data"})
            settings["teacher"] = settings["teacher"] and settings["teacher"].rpartition("/")[2]
            stages.append({"name": stage.name, **settings})
        start = self.start.reference if self.start else FROM_BASE
        return {"recipe": self.recipe, "from": start, "layers": self.layers, "stages": stages}
