"""The kinds of registry entry."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from zoo.plugins.errors import InputError, unknown
from zoo.registry.datasets import DatasetEntry, Parts
from zoo.registry.fields import Entry, Ref
from zoo.registry.recipes import Overrides, RecipeEntry

Rules = Literal["v1.5-style", "v1.5", "v1.6", "proxy"]
Metric = Literal["nll", "brier", "ece", "accuracy", "intelligence", "capability", "decision_index"]
BAR = re.compile(r"\s*(<=|>=|<|>)\s*(-?(?:\d+\.?\d*|\.\d+))\s*")
BAR_METRICS = (*get_args(Metric), "coverage", "band", "latency")
INDEX_TIE = 0.25


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(f"{name!r} cannot be a name: use up to 100 letters, digits, `.`, `+`, `-` and `_`")
    return name


def _distinct(seeds: list[int]) -> list[int]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("give at least one seed, and each seed once")
    return seeds


def _enough_folds(folds: int) -> int:
    if folds == 1:
        raise InputError("give 2 or more, or 0 for no cross-validation")
    return folds


Name = Annotated[str, AfterValidator(check_name)]
Seeds = Annotated[list[NonNegativeInt], AfterValidator(_distinct)]


class Shape(Entry):
    """A base's size, so that a dry run needs nothing from the Hub."""

    layers: PositiveInt
    width: PositiveInt
    parameters: PositiveInt
    linear_parameters: PositiveInt
    window: PositiveInt | None = None
    causal: bool | None = None


class BaseEntry(Entry):
    source: Ref
    revision: str | None = None
    plugin: str | None = None
    options: dict[str, Any] = {}
    shape: Shape | None = None
    stand_in: dict[str, Any] = {}
    """Config keys from which `zoo bench --random` builds the same layers."""
    license: str | None = None
    description: str = ""


class VisionEntry(Entry):
    plugin: str
    source: Ref | None = None
    revision: str | None = None
    options: dict[str, Any] = {}
    license: str | None = None
    description: str = ""


class Arm(Entry):
    base: Ref | None = None
    candidate: Ref | None = None
    url: str | None = None
    """Of another system's /v1/systemone; `candidate` may hold it too."""
    model: str | None = None
    """The name to ask that system for."""
    key_env: str | None = None
    """The environment variable that holds that system's key."""
    vision: str | None = None
    recipe: str | None = None
    layers: PositiveInt | None = None
    seeds: Seeds | None = None
    set: Overrides = {}

    @model_validator(mode="after")
    def _base_or_candidate(self) -> Self:
        given = [key for key in ("base", "candidate", "url") if getattr(self, key)]
        if len(given) != 1:
            raise InputError("an arm needs either `base` or `candidate`, or else `url`")
        for_urls = self.model_fields_set & {"model", "key_env"}
        if for_urls and not (self.url or "://" in (self.candidate or "")):
            raise InputError(f"`{min(for_urls)}` applies only to an arm that is a URL")
        if not self.base and (others := self.model_fields_set - for_urls - set(given)):
            raise InputError(f"a `{given[0]}` is used as it is, so `{min(others)}` cannot apply")
        return self


class Rule(Entry):
    kind: Literal["interval", "best-seed"] = "interval"
    incumbent: str | None = None
    """Unset: the first arm."""
    metric: Metric | Literal["proxy"] = "nll"
    """`proxy` is short for Intelligence under the `proxy` rules."""
    rules: Rules = "v1.5-style"
    tie_within: NonNegativeFloat | None = None
    """Unset: 0.25 for the Decision Index, 1.0 for the other metrics that run to 100, else 0."""
    tie_breaks: list[Metric | Literal["latency"]] = ["brier", "latency"]
    bars: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _ties_of_the_index(cls, raw: Any) -> Any:
        is_index = isinstance(raw, dict) and raw.get("metric") == "decision_index"
        return {"tie_within": INDEX_TIE, **raw} if is_index else raw

    @model_validator(mode="after")
    def _readable_bars(self) -> Self:
        for metric, bar in self.bars.items():
            if metric not in BAR_METRICS:
                raise unknown("metric in `bars`", metric, BAR_METRICS)
            if not BAR.fullmatch(bar):
                raise InputError(f"bars.{metric}: {bar!r} is not a comparison such as '<= 0.07'")
        return self


class BakeoffEntry(Parts):
    recipe: str = "quick"
    seeds: Seeds = [0, 1, 2]
    held_out_rows: PositiveInt | None = None
    """The size of each part that is split off `train`. Unset: a tenth, and at most 2,000 rows."""
    folds: Annotated[int, Field(ge=0, le=20), AfterValidator(_enough_folds)] | None = None
    """Cross-validate in this many folds, or with 0 never. Unset: only a small table is."""
    accuracy: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """Wanted of the answers that are not flagged for review."""
    untrained: bool = False
    """Also score each base with no training, as a baseline."""
    set: Overrides = {}
    arms: dict[Name, Arm] = Field(min_length=1)
    rule: Rule = Field(default_factory=Rule)
    description: str = ""

    @model_validator(mode="after")
    def _incumbent_is_an_arm(self) -> Self:
        if self.rule.incumbent is not None and self.rule.incumbent not in self.arms:
            raise unknown("arm in rule.incumbent", self.rule.incumbent, self.arms)
        return self


class CandidateEntry(Entry):
    source: Ref
    """A package folder or archive, a URL, or a Hub id."""
    revision: str | None = None
    digest: str | None = None
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """Of the archive."""
    options: dict[str, Any] = {}
    """What a package in another format leaves out. That format's plugin checks them."""
    license: str | None = None
    description: str = ""


ENTRY_TYPES: dict[str, type[Entry]] = {
    "bases": BaseEntry,
    "vision": VisionEntry,
    "recipes": RecipeEntry,
    "datasets": DatasetEntry,
    "bakeoffs": BakeoffEntry,
    "candidates": CandidateEntry,
}
