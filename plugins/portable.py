"""A model as plain data: what a package format is read into, and written from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from zoo.plugins.checkpoint import Base

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Lora:
    """The update (alpha / rank) B A of each adapted module."""

    tensors: dict[str, torch.Tensor]
    """By PEFT's names, from the text torso: `base_model.model.{module}.lora_A.weight` and `.lora_B.weight`."""
    alpha: float
    targets: list[str]
    """Endings of module names. Every linear module that has one must have its factors."""


@dataclass(frozen=True)
class Images:
    """How a model sees."""

    plugin: str
    tower: Base | None = None
    """With the vision plugin's options. None: the base's own, and a base that has none reads text only."""
    projector: dict[str, torch.Tensor] | None = None
    max_pixels: int | None = None
    max_side: int | None = None


@dataclass(frozen=True)
class Portable:
    base: Base
    """A Hub id or a folder. With no revision, the registry's is used, or else the newest."""
    tokenizer_json: str
    prompt: dict[str, Any]
    """As under `prompt` in a package's `zoo.json`."""
    head: dict[str, Any]
    """As under `head` there."""
    head_tensors: dict[str, torch.Tensor]
    lora: Lora | None
    images: Images | None = None
    layers: int | None = None
    """None: all of the base's."""
    final_norm: bool = True
    ordinal_smoothing: float = 0.0
    temperatures: dict[str, float] = field(default_factory=dict)
    image_temperatures: dict[str, float] = field(default_factory=dict)
    questions: dict[str, dict[str, Any]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """The files that `head` and `lora` came from, for errors to name."""
