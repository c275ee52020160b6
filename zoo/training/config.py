"""The plan of a run: one base taken through one recipe. Planning checks all that needs no rows or weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from zoo.data.captions import read_captions
from zoo.data.datasets import read_parts
from zoo.data.rows import Row
from zoo.model.spec import VisionSpec
from zoo.model.torsos import without_weights
from zoo.packages.loading import Package, find_model
from zoo.plugins import InputError, Torso
from zoo.plugins.linear import is_linear
from zoo.plugins.manager import part
from zoo.plugins.redaction import redacted
from zoo.registry import Registry
from zoo.registry.bases import NamedBase
from zoo.registry.recipes import ARCHITECTURE, Settings
from zoo.registry.schema import Shape
from zoo.registry.towers import NamedVision
from zoo.training.applicability import by_key, refuse_unused, unused_by_plan
from zoo.training.stages import FROM_BASE, Stage, resolve_recipe
from zoo.training.teaching import Source

DEPTHS = 6
MAX_TUNED_PARAMETERS = 200_000_000
FULL_METHOD_KEYS = ("method", "train_embeddings")


def shape_of(base: NamedBase) -> Shape:
    """Return a base's size, from its registry entry or else from its config alone."""
    if base.entry.shape:
        return base.entry.shape
    return torso_shape(without_weights(base.plugin, base.unpinned))


def spaced_depths(layers: int) -> list[int]:
    """Up to `DEPTHS` evenly spaced numbers of layers, the last of which is all of them."""
    return sorted({-(-layers * number // DEPTHS) for number in range(1, DEPTHS + 1)})


def _may_have_final_norm(base: NamedBase, shape: Shape) -> bool:
    """Tell whether a base could have one. Many encoders have norms only in their embeddings and layers."""
    if shape.causal is not False:
        return True
    torso = without_weights(base.plugin, base.unpinned)
    norms = (name for name, module in torso.model.named_modules() if "norm" in type(module).__name__.lower())
    return any(not name.startswith(("embeddings.", f"{torso.layers_path}.")) for name in norms)


def torso_shape(torso: Torso) -> Shape:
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


def _architecture_of(start: Package) -> dict[str, Any]:
    """Return the recipe keys that a model fixes. Its weights show most; its record has those that only began it."""
    record = start.record
    stages = record.get("stages", []) if record.get("from") == FROM_BASE else []
    first: dict[str, Any] = next((stage for stage in stages if stage.get("objective") == "decide"), {})
    began = {
        key: first[key]
        for key in ("head_start", "lora_layers", "train_embeddings", "init_seed")
        if first.get(key) is not None
    }
    return began | start.weights.architecture


@dataclass
class RunConfig:
    """A base and the stages of a recipe. After `plan`, each stage's settings are those that will be in effect."""

    base: NamedBase
    recipe: str
    stages: list[Stage]
    overrides: dict[str, Any]
    registry: Registry
    exact_layers: int | None = None
    uses_own_data: bool = False
    """True when the run names no data, so that each stage keeps the recipe's."""
    vision: NamedVision | None = None
    _read: dict[tuple[tuple[str, ...], bool], list[Row]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Leave behind the rows that were read, which may be many."""
        return {**vars(self), "_read": {}}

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
    ) -> "RunConfig":
        """Check a run. `layers` and `vision` are the arm's own; without `has_data`, the recipe's data is used."""
        of_arm = {key: value for key, value in {"layers": layers, "vision": vision}.items() if value}
        stages = resolve_recipe(recipe, registry, of_arm | overrides)
        config = cls(
            NamedBase.find(base, registry), recipe, stages, overrides, registry, layers, not has_data
        )
        config.base.options  # noqa: B018 (reading them checks them)
        if layers and layers > config.shape.layers:
            raise InputError(
                f"{config.base.name} has {config.shape.layers} layers, so {layers} cannot be kept"
            )
        if has_data and overrides.get("data"):
            raise InputError("`data` cannot apply: the run's own training data replaces it; leave one out")
        if not has_data and not config.data:
            raise InputError(f"recipe {recipe!r} has no data of its own, so training data must be given")
        for teacher in filter(None, (stage.settings.teacher for stage in stages)):
            Source(teacher, registry).check_for_recipe()
        for settings in (stage.settings for stage in stages):
            part("method", settings.method)
            if not part("layout", settings.layout).can_train:
                raise InputError(
                    f"the layout {settings.layout!r} is for untrained models, and cannot be trained"
                )
            if not part("head", settings.head).can_train:
                raise InputError(
                    f"the head {settings.head!r} only loads published models, and cannot be trained"
                )
        if config.start:
            config._check_start(config.start)
        config._adapt_large_base()
        config._choose_vision(vision or stages[-1].settings.vision)
        config._cap_sizes()
        config._hold_architecture()
        config._drop_unused()
        return config

    @staticmethod
    def _hold(stage: Stage, values: dict[str, Any], reason: str) -> Stage:
        """Give a stage these values, unless the user set others. `reason` may hold {key} and {value}."""
        for key in (key for key in values if key in stage.given):
            if (asked := getattr(stage.settings, key)) not in (values[key], None, "auto"):
                cause = reason.replace("{key}", key).replace("{value}", json.dumps(values[key]))
                raise InputError(f"{stage.given[key]} cannot be {json.dumps(redacted(asked))}: {cause}")
        return stage.with_settings(**values)

    def _adapt_large_base(self) -> None:
        """Tuning all of a large base takes gigabytes for each fit, so it gets LoRA unless the user asks."""
        if self.shape.linear_parameters > MAX_TUNED_PARAMETERS and not self.start:
            self.stages = [
                stage.with_settings(method="lora")
                if stage.settings.method == "full" and stage.given.keys().isdisjoint(FULL_METHOD_KEYS)
                else stage
                for stage in self.stages
            ]

    def _cap_sizes(self) -> None:
        """Bring a recipe's sizes down to the base's."""
        limits = {
            "layers": (self.shape.layers, f"{self.base.name} has {{value}} layers"),
            "lora_layers": (self.layers, "the model has {value} layers"),
            "window": (self.shape.window, f"the context window of {self.base.name} is {{value}} tokens"),
        }
        for key, (limit, reason) in limits.items():
            self.stages = [
                self._hold(stage, {key: limit}, reason)
                if limit and (getattr(stage.settings, key) or 0) > limit
                else stage
                for stage in self.stages
            ]

    def _hold_architecture(self) -> None:
        """Give every stage the depth and vision of the run, and a continuing one the architecture of its start."""
        whole_run: dict[str, Any] = {
            "layers": self.layers,
            "vision": None,
            "max_pixels": self.stages[-1].settings.max_pixels,
        }
        if self.vision:
            whole_run["vision"] = self.vision.name
        elif self.start and (graft := self.start.weights.spec.vision):
            whole_run |= {"vision": graft.name, "max_pixels": graft.max_pixels}
        held, source = self.first_settings.model_dump(include=set(ARCHITECTURE)), "the first stage"
        if self.start:
            held, source = _architecture_of(self.start), self.start.name
        unknown = dict.fromkeys(set(ARCHITECTURE) - held.keys(), f"the weights come from {source}")
        stages, is_soup = [], False
        for stage in self.stages:
            is_caption = stage.settings.objective == "caption"
            values = {key: value for key, value in held.items() if not is_caption or key == "init_seed"}
            stage = self._hold(
                stage, values, f"{source} has {{key}} = {{value}}, and a stage that continues keeps it"
            )
            stage = self._hold(stage, whole_run, "the whole model has {key} = {value}")
            unused = {key: why for key, why in unknown.items() if not is_caption or key == "init_seed"}
            if is_soup:
                unused |= dict.fromkeys(["lora_rank", "lora_alpha"], "the adapter comes from a soup")
            is_soup |= stage.settings.members > 1 and not is_caption
            stages.append(replace(stage, unused=unused))
        self.stages = stages

    def _drop_unused(self) -> None:
        """Refuse the user's settings that cannot apply, and put the defaults in place of the recipe's."""
        facts = self.base.name, self.shape.causal is False, bool(self.vision or self.start_has_graft)
        stages = [
            replace(s, unused=s.unused | by_key(unused_by_plan(s.settings, *facts))) for s in self.stages
        ]
        if not (self.start or self.first_settings.final_norm or _may_have_final_norm(self.base, self.shape)):
            no_norm = {"final_norm": f"{self.base.name} has no norm after its last layer"}
            stages = [replace(stage, unused=no_norm | stage.unused) for stage in stages]
        refuse_unused(stages)
        defaults = Settings().model_dump()
        self.stages = []
        for stage in stages:
            # With no anchor to train them toward, copies without their image would only waste steps.
            is_blind_off = "blind_share" in stage.unused
            values = {key: defaults[key] for key in stage.unused} | (
                {"blind_share": 0.0} if is_blind_off else {}
            )
            self.stages.append(stage.with_settings(**values))

    def _choose_vision(self, name: str | None) -> None:
        if self.start_has_graft and self.vision_spec:
            if name not in (None, self.vision_spec.name):
                raise InputError(
                    f"the start has the graft {self.vision_spec.name!r}, so it cannot take {name!r}"
                )
        else:
            self.vision = NamedVision.find(name, self.base, self.registry)
        if self.vision:  # a recipe's short window is meant for text, which alone can be read in several
            self.stages = [
                stage.with_settings(window=None)
                if part("layout", stage.settings.layout).reads_state_alone and "window" not in stage.given
                else stage
                for stage in self.stages
            ]
        tokens, window = self.image_tokens, self.first_settings.window or self.shape.window
        if window and tokens >= window:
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
    def image_tokens(self) -> int:
        """How many tokens an image takes, or 0 if that is not known before it is seen."""
        return (self.vision and self.vision.eyes.tower.tokens) or 0

    @cached_property
    def has_text_side(self) -> bool:
        """Whether a new graft's tower has one."""
        return bool(self.vision and self.vision.eyes.tower.text)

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
        """The settings of the stage that makes the head, and the adapter if there is one."""
        return next((s for s in self.stages if s.settings.objective == "decide"), self.stages[0]).settings

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.base)

    @cached_property
    def start(self) -> Package | None:
        start = self.stages[0].start
        return None if start in (None, FROM_BASE) else find_model(str(start), self.registry)

    def _check_start(self, start: Package) -> None:
        spec, copied_from = start.weights.spec, start.record.get("base", {}).get("source")
        if not spec.merged and self.base.entry.source not in (spec.base.source, copied_from):
            raise InputError(
                f"{start.name} was trained on {spec.base.source}, not on {self.base.entry.source}"
            )
        if not part("head", spec.head.kind).can_train:
            raise InputError(f"{start.name} has a {spec.head.kind} head, which cannot be trained further")
        if spec.merged:
            raise InputError(f"{start.name} is merged into its base; start from a model that has an adapter")
        first = self.stages[0]
        is_frozen = part("method", first.settings.method).is_frozen and "method" not in first.given
        if is_frozen and not part("method", spec.method).is_frozen:
            raise InputError(
                f"the recipe {self.recipe!r} leaves the torso frozen, but {start.name} has the method "
                f"{spec.method!r}, which a stage that continues keeps; choose another recipe"
            )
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

    def read(self, names: Sequence[str], are_captions: bool) -> list[Row]:
        """Read a stage's own data, once for all seeds and folds."""
        key = (tuple(names), are_captions)
        if key not in self._read and are_captions:
            paths = (self.registry.path_or_unknown("datasets", name) for name in names)
            self._read[key] = [row for path in paths for row in read_captions(path)]
        elif key not in self._read:
            self._read[key] = read_parts({"train": names}, self.registry).get("train", [])
        return self._read[key]

    def describe(self, stages: Sequence[Stage] = ()) -> dict[str, Any]:
        """Return the exact recipe, for a package. A key that had no effect is null, and files lose their folders.

        `stages` stand in for the plan's own, once the rows have shown more keys to be unused.
        """
        described = []
        for stage in stages or self.stages:
            settings = redacted(stage.settings.model_dump(mode="json", exclude={"data", "replay"}))
            settings["teacher"] = settings["teacher"] and settings["teacher"].rpartition("/")[2]
            used = {key: None if key in stage.unused else value for key, value in settings.items()}
            described.append({"name": stage.name, **used})
        return {
            "recipe": self.recipe,
            "from": self.start.reference if self.start else FROM_BASE,
            "layers": self.layers,
            "vision": self.vision and self.vision.name,
            "stages": described,
        }
