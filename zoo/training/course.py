"""A course: one base taken through one recipe. Planning one checks everything, and reads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from zoo.data.captions import captions_from, read_captions
from zoo.data.datasets import read_parts
from zoo.data.rows import Row
from zoo.data.splits import Splits, apart_from, sample, seen_marks
from zoo.model.adapter import is_linear
from zoo.model.network import build_torso
from zoo.model.spec import VisionSpec
from zoo.packages.loading import Model, find_model
from zoo.plugins import InputError
from zoo.plugins.checkpoint import quiet_transformers
from zoo.registry import Registry
from zoo.registry.bases import NamedBase
from zoo.registry.datasets import Teacher
from zoo.registry.recipes import Settings
from zoo.registry.schema import Shape
from zoo.registry.towers import NamedVision
from zoo.training.mixing import blind_copies, replayed
from zoo.training.stages import FROM_BASE, Stage, resolve_recipe
from zoo.training.teaching import Source


def shape_of(base: NamedBase) -> Shape:
    """From the registry entry, or else from the config alone."""
    if base.entry.shape:
        return base.entry.shape
    import torch

    with quiet_transformers():
        torso = build_torso(base.plugin, base.unpinned, None, torch.float32)
    flags = (module.is_causal for module in torso.layers.modules() if hasattr(module, "is_causal"))
    return Shape(
        layers=len(torso.layers),
        width=torso.width,
        window=torso.window,
        causal=getattr(torso, "causal", next(flags, None)),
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
    vision: NamedVision | None = None
    _read: dict[tuple[str, ...], list[Row]] = field(default_factory=dict)

    @classmethod
    def plan(
        cls,
        base: str,
        recipe: str,
        overrides: dict[str, Any],
        registry: Registry,
        layers: int | None = None,
        has_data: bool = True,
        vision: str | None = None,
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
        course._choose_vision(vision or stages[-1].settings.vision)
        return course

    def _choose_vision(self, name: str | None) -> None:
        if self.start_has_graft and self.vision_spec:
            if name not in (None, self.vision_spec.name):
                raise InputError(
                    f"the start has the graft {self.vision_spec.name!r}, so it cannot take {name!r}"
                )
        else:
            self.vision = NamedVision.find(name, self.base, self.registry)
        tokens, window = (
            self.vision and self.vision.eyes.tower.tokens,
            self.first_settings.window or self.shape.window,
        )
        if tokens and window and tokens >= window:
            raise InputError(
                f"an image takes {tokens} tokens with {name}, and the context window is {window}"
            )
        if self.stages[-1].settings.objective == "caption":
            raise InputError("a recipe cannot end with a `caption` stage: that trains no head")
        if any(stage.settings.objective == "caption" for stage in self.stages):
            if not self.start_has_graft and not (self.vision and self.vision.entry.source):
                raise InputError("a `caption` stage trains a graft's projector; name one with `vision`")
            if self.shape.causal is False:
                raise InputError(
                    f"a `caption` stage needs a causal language model, and {self.base.name} is an encoder"
                )

    @property
    def start_has_graft(self) -> bool:
        return bool(self.start and self.start.weights.projector)

    @property
    def vision_spec(self) -> VisionSpec | None:
        if self.start and self.start_has_graft:
            return self.start.weights.spec.vision
        if not self.vision:
            return None
        budget = self.stages[-1].settings.max_pixels
        return VisionSpec(
            name=self.vision.name,
            plugin=self.vision.entry.plugin,
            tower=self.vision.pinned,
            max_pixels=budget,
        )

    @property
    def first_settings(self) -> Settings:
        """Those of the stage that makes the adapter and the head."""
        return next((s for s in self.stages if s.settings.objective == "decide"), self.stages[0]).settings

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.base)

    @cached_property
    def start(self) -> Model | None:
        start = self.stages[0].start
        return None if start in (None, FROM_BASE) else find_model(str(start), self.registry)

    def _check_start(self, start: Model) -> None:
        spec, copied_from = start.weights.spec, start.record.get("base", {}).get("source")
        if not spec.merged and self.base.entry.source not in (spec.base.source, copied_from):
            raise InputError(
                f"{start.name} was trained on {spec.base.source}, not on {self.base.entry.source}"
            )
        if spec.head.kind == "slot":
            raise InputError(f"{start.name} has a slot head, which cannot be trained further")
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
        return self.exact_layers or min(self.first_settings.layers or self.shape.layers, self.shape.layers)

    @property
    def data(self) -> list[str]:
        """The recipe's own data: that of its last stage."""
        return self.stages[-1].settings.data

    def _sources(self, names: Sequence[str], splits: Splits, are_captions: bool = False) -> list[Row]:
        """Rows from outside the run's own data. None that is related to an evaluated row is kept."""
        if tuple(names) not in self._read:
            if are_captions:
                rows = [
                    row
                    for name in names
                    for row in read_captions(self.registry.path_or_unknown("datasets", name))
                ]
            else:
                rows = read_parts({"train": names}, self.registry).get("train", [])
            self._read[tuple(names)] = apart_from(rows, seen_marks(splits.held_out))
        return self._read[tuple(names)]

    def replay(self, stage: Stage, splits: Splits) -> list[Row]:
        is_used = stage.settings.replay and (self.uses_own_data or "replay" in stage.kept)
        return (
            self._sources(stage.settings.replay, splits)
            if is_used and stage.settings.objective == "decide"
            else []
        )

    def labelled_rows(self, stage: Stage, splits: Splits) -> list[Row]:
        settings, is_caption = stage.settings, stage.settings.objective == "caption"
        if "data" in stage.kept or (self.uses_own_data and settings.data not in ([], self.data)):
            rows = self._sources(settings.data, splits, is_caption)
        else:
            rows = captions_from(splits.train) if is_caption else splits.train
        rows = sample(rows, settings.max_rows) + self.replay(stage, splits)
        if not rows:
            raise InputError(f"stage {stage.name!r} has no {'captions' if is_caption else 'training rows'}")
        pictured = [row for row in rows if row.images]
        return pictured + replayed([row for row in rows if not row.images], settings) if pictured else rows

    def rows(self, stage: Stage, splits: Splits) -> list[Row]:
        """All that a stage trains on."""
        rows, settings = self.labelled_rows(stage, splits), stage.settings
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

    def check_rows(self, splits: Splits) -> None:
        """Refuse images without eyes, and a graft that nothing would train."""
        trained = [row for stage in self.stages for row in self.labelled_rows(stage, splits) if row.images]
        pictured = trained or [row for row in splits.held_out if row.images]
        if pictured and not self.vision and not self.start_has_graft:
            raise InputError(
                f"row {pictured[0].id} has images, and {self.base.name} reads text only; "
                "give it a vision adapter from `zoo list vision`"
            )
        if self.vision and self.vision.entry.source and not trained:
            raise InputError(
                f"the graft {self.vision.name} needs training rows with images, and there are none"
            )

    def describe(self) -> dict[str, Any]:
        """The exact recipe, for a package. Files are named without their folders."""
        stages = []
        for stage in self.stages:
            settings = stage.settings.model_dump(mode="json", exclude={"data", "replay"})
            settings["teacher"] = settings["teacher"] and settings["teacher"].rpartition("/")[2]
            stages.append({"name": stage.name, **settings})
        start = self.start.reference if self.start else FROM_BASE
        return {
            "recipe": self.recipe,
            "from": start,
            "layers": self.layers,
            "vision": self.vision and self.vision.name,
            "stages": stages,
        }
