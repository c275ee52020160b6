"""Everything besides weights that decides a model's answers. A package stores it as `zoo.json`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat

from zoo.kinds import Kind
from zoo.registry.bases import Pinned

PACKAGE_FORMAT = 1


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class PromptSpec(Part):
    layout: Literal["compact", "strands", "ptr14"]
    query: Literal["last", "mean"]
    option: Literal["last", "mean"]
    causal: bool
    order_free: bool
    window: int
    start_ids: list[int]
    end_ids: list[int]
    chat: tuple[str, str] | None = None
    """What the chat template writes before and after a user's message."""


class HeadSpec(Part):
    kind: Literal["pointer", "bilinear"]
    width: int
    dim: int


class VisionSpec(Part):
    name: str
    plugin: str
    tower: Pinned | None
    """None for the base's own. Its options hold the preprocessing."""
    max_pixels: int | None
    max_side: int | None = None
    has_projector: bool = False


class Spec(Part):
    format: int = PACKAGE_FORMAT
    base: Pinned
    layers: int
    final_norm: bool
    merged: bool = False
    """Whether the base's weights already hold the update, so that there is no adapter."""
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

    def temperature(self, kind: Kind, has_images: bool) -> float:
        for_text = self.temperatures.get(kind, 1.0)
        return self.image_temperatures.get(kind, for_text) if has_images else for_text
