"""The hooks. A call goes to the base's own plugin, then to the default one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pluggy

if TYPE_CHECKING:
    import torch

    from zoo.plugins.checkpoint import Base, Cut
    from zoo.plugins.head import Head
    from zoo.plugins.layout import Layout
    from zoo.plugins.method import Method
    from zoo.plugins.portable import Portable
    from zoo.plugins.runtime import Runtime
    from zoo.plugins.torso import Torso
    from zoo.plugins.vision import Eyes, Tower

hookspec = pluggy.HookspecMarker("zoo")
hookimpl = pluggy.HookimplMarker("zoo")


Dtype = Literal["fp32", "bf16", "fp16", "int8"]


@dataclass(frozen=True)
class Device:
    """Where work runs, and the fastest dtype that it supports."""

    name: str
    dtype: Dtype
    """A hook never gets int8: the core rounds a torso that was loaded in fp32."""
    memory: int
    is_automatic: bool = False
    """Whether the hardware chose the dtype, and not the user."""

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def is_half(self) -> bool:
        """Whether its floats have 16 bits."""
        return self.dtype in ("bf16", "fp16")


@dataclass(frozen=True)
class Readout:
    """Where the head reads. An option is read at its last token, or as the mean of its tokens."""

    query: Literal["last", "mean"] = "mean"
    """The prompt's last token, or the mean of the state and the instructions, which learns faster."""
    option: Literal["last", "mean"] = "mean"
    order_free: bool | None = None
    """Whether options can be hidden from each other. None: if the torso passes its packing check."""


@dataclass(frozen=True)
class Training:
    """How a family trains on one device. The core chooses whatever is left as None."""

    targets: tuple[str, ...] | None = None
    """Endings of the module names that get LoRA. None: every linear module inside the layers."""
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    lr: float | None = None
    checkpointing: bool | None = None
    notice: str | None = None
    """Said once, such as the name of a fast kernel that is missing."""


class Hooks:
    """Every hook that a plugin may have."""

    @hookspec(firstresult=True)
    def zoo_truncate(self, base: Base, layers: int | None) -> Cut | None:
        """Describe the first `layers` layers (None: all), so that the rest is never read."""

    @hookspec(firstresult=True)
    def zoo_load(self, base: Base, cut: Cut, dtype: torch.dtype) -> Torso | None:
        """Load the text torso, with no weight left random."""

    @hookspec(firstresult=True)
    def zoo_readout(self, base: Base) -> Readout | None:
        """Say where states are read. `zoo show` calls it, so it must not import torch."""

    @hookspec(firstresult=True)
    def zoo_training(self, base: Base, device: Device) -> Training | None:
        """Say how to train on this device."""

    @hookspec(firstresult=True)
    def zoo_tower(self, base: Base) -> Tower | None:
        """Expose the base's own vision tower, whose features are token embeddings. Read no weights yet."""

    @hookspec(firstresult=True)
    def zoo_eyes(self, tower: Base | None, own: Tower | None) -> Eyes | None:
        """Make a vision adapter from the entry's `source`, or the base's `own` tower; refuse what cannot work."""

    @hookspec(firstresult=True)
    def zoo_layouts(self) -> dict[str, type[Layout]] | None:
        """Give layouts, by the name that a recipe's `layout` takes."""

    @hookspec(firstresult=True)
    def zoo_heads(self) -> dict[str, type[Head]] | None:
        """Give heads, by the name that a recipe's `head` takes."""

    @hookspec(firstresult=True)
    def zoo_methods(self) -> dict[str, type[Method]] | None:
        """Give methods, by the name that a recipe's `method` takes."""

    @hookspec(firstresult=True)
    def zoo_runtimes(self) -> dict[str, type[Runtime]] | None:
        """Give runtimes, by the name that `--runtime` takes."""

    @hookspec(firstresult=True)
    def zoo_options(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """Check the `options` table of a registry entry, and return it with defaults filled in."""

    @hookspec(firstresult=True)
    def zoo_claims(self) -> list[str] | None:
        """Name the `model_type` values that this plugin serves when an entry names no plugin."""

    @hookspec(firstresult=True)
    def zoo_registry(self) -> Path | None:
        """Give a registry file, whose entries join the registry."""

    @hookspec(firstresult=True)
    def zoo_package_files(self, folder: Path) -> list[str] | None:
        """If the folder is in this plugin's package format, name the files that decide its answers."""

    @hookspec(firstresult=True)
    def zoo_read_package(self, folder: Path, options: dict[str, Any]) -> Portable | None:
        """Read such a folder. `options`, from its registry entry, supply what the format leaves out."""

    @hookspec(firstresult=True)
    def zoo_write_package(self, model: Portable, folder: Path) -> list[str] | None:
        """Fill an empty folder, or refuse a model that would answer otherwise. Return notes for the user."""
