"""The processes that torchrun or `accelerate launch` started to train one model. Rank 0 is the main process."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from zoo.plugins.errors import CheckError, InputError, first_line

if TYPE_CHECKING:
    import torch

PATIENCE = timedelta(days=7)
"""The others wait while the main process labels, calibrates and tests. The launcher is what notices a death."""


def launched() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def refuse_launcher(command: str) -> None:
    if launched()[1] > 1:
        raise InputError(
            f"only `zoo train` runs under torchrun or `accelerate launch`; run `{command}` alone"
        )


@dataclass
class ProcessGroup:
    """This process's place among those that train one model together. Alone, it is a group of one."""

    rank: int = 0
    size: int = 1
    device: str | None = None
    is_training: bool = False
    """Whether a job is under way. The others then expect gradients from the main process, and no message."""

    @classmethod
    def join(cls, device: str | None) -> "ProcessGroup":
        if launched()[1] == 1:
            return cls(device=device)
        import torch
        from accelerate import PartialState

        if device not in (None, "auto", "cpu", "cuda"):
            raise InputError(
                "each launched process takes a GPU of its own; choose them with CUDA_VISIBLE_DEVICES"
            )
        # Unless it is told `cpu`, accelerate leaves each process of a machine with no GPU on its own.
        is_cpu = device == "cpu" or (device != "cuda" and not torch.cuda.is_available())
        state = PartialState(cpu=is_cpu, timeout=PATIENCE)
        if state.num_processes != launched()[1]:
            raise InputError(f"the launched processes cannot work together on {device or state.device}")
        atexit.register(state.destroy_process_group)
        return cls(state.process_index, state.num_processes, str(state.device))

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def broadcast(self, message: Any = None) -> Any:
        """Return the main process's message, in every process."""
        if self.size == 1:
            return message
        from accelerate.utils import broadcast_object_list

        with _together():
            return broadcast_object_list([message])[0]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Share the training jobs of this block with the other processes. If the block fails, tell them to exit."""
        token = _led.set(self)
        try:
            yield
        except Exception:
            if not self.is_training:
                self.broadcast(None)
            raise
        finally:
            _led.reset(token)

    @contextmanager
    def training(self, job: Any) -> Iterator[None]:
        self.is_training = True
        self.broadcast(job)
        yield
        self.is_training = False

    def share(self, lengths: Sequence[int]) -> list[int]:
        """This process's rows, by index, so that all get about as many tokens. There may be none."""
        loads, rows = [0] * self.size, []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            rank = loads.index(min(loads))
            loads[rank] += lengths[index]
            if rank == self.rank:
                rows.append(index)
        return sorted(rows)

    def all_reduce(
        self, parameters: Sequence["torch.nn.Parameter"], loss: "torch.Tensor", signal: int = 0
    ) -> tuple["torch.Tensor", int]:
        """Sum the gradients in place. Return the summed loss, and a signal that some process got, or 0.

        A row's loss is already weighted for the whole step, so DDP's mean over processes would be wrong.
        """
        if self.size == 1:
            return loss, signal
        import torch

        from zoo.plugins.tensors import to_device

        # The optimiser passes over a parameter with no gradient, and would move one with a gradient of zero.
        has_gradient = [parameter.grad is not None for parameter in parameters]
        signals = [signal * (rank == self.rank) for rank in range(self.size)]
        facts = to_device(torch.tensor([*has_gradient, *signals], dtype=loss.dtype), loss.device)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        parts = [part.flatten() for part in (loss, facts, *gradients)]
        loss, facts, *gradients = self._sum(torch.cat(parts)).split([len(part) for part in parts])
        counts = facts.tolist()
        for parameter, gradient, count in zip(parameters, gradients, counts, strict=False):
            parameter.grad = gradient.view_as(parameter) if count else None
        return loss[0], int(max(counts[len(parameters) :]))

    def _sum(self, tensor: "torch.Tensor") -> "torch.Tensor":
        from accelerate.utils import reduce

        with _together():
            return reduce(tensor, "sum")


_led: ContextVar[ProcessGroup | None] = ContextVar("team", default=None)


def current_group() -> ProcessGroup:
    return _led.get() or ProcessGroup()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CheckError(f"lost touch with another training process: {first_line(error)}") from None
