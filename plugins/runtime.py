"""The contract for runtimes: how a finished model runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from zoo.plugins.errors import ExportError
from zoo.plugins.hooks import Device, Dtype

if TYPE_CHECKING:
    from zoo.plugins.layout import Prompt
    from zoo.plugins.network import Network
    from zoo.plugins.questions import Floats


def _no_graph() -> Path:
    raise ExportError("the model is still being trained")


@dataclass(frozen=True)
class Runnable:
    """A finished model, as a runtime gets it. Nothing heavy is loaded until it is asked for."""

    name: str
    network: Callable[[], Network]
    """Loads the torch module from tokens to logits: in the device's dtype, or in fp32 for int8."""
    sample: Callable[[], list[Prompt]]
    """Gives a few made-up prompts, for tracing or for calibrating a quantiser."""
    export: Callable[[], Path] = _no_graph
    """Gives the folder of its ONNX graph, which is written at the first call and kept on disk."""
    shares_weights: bool = False
    """Whether other loaded models use the torso's tensors, so that copying them would waste memory."""
    compiled: Path = Path()
    """The folder that the runtime's `compile` filled."""


class Runtime(ABC):
    """What turns prompts into logits. Layouts, temperatures and answers are not its concern."""

    runs_exports: ClassVar[bool] = False
    """Whether it runs `model.export()`, on a CPU, and so needs no torch. Such a runtime is compiled and checked."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The distributions that it needs. A new version of one makes it compile anew."""
    preference: ClassVar[dict[Dtype, int]] = {}
    """If it runs exports: the precisions that it has. `auto` takes the highest number, and torch's is 0."""
    network: Network | None = None
    """The torch module, if it keeps one. The reuse of stored states needs it."""
    most_options: int | None = None
    """The head's `most_options`, if the runtime keeps no network."""
    pass_tokens: int = 1024
    """How many tokens it wants in one call of `logits`."""

    def __init__(self, model: Runnable, device: Device) -> None:
        """Get ready to answer, or raise `InputError` if this model or precision cannot run here."""
        self.model, self.device = model, device

    @classmethod
    def has_int8(cls) -> bool:
        """Whether it can answer in int8 on this machine's CPU."""
        return "int8" in cls.preference

    @classmethod
    def compile(cls, model: Runnable, device: Device) -> None:
        """If it runs exports: write into `model.compiled` whatever takes long to make. That is kept on disk."""
        return

    @abstractmethod
    def logits(self, prompts: Sequence[Prompt]) -> Floats:
        """The logits [reads, most options] of all the prompts' reads, padded. One thread calls it at a time."""
