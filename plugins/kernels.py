"""Checking a GPU's kernel against plain torch before it is used, and compiling one for all sizes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from zoo.plugins.errors import first_line

TOLERANCE = 0.05
"""Relative, for each output and each gradient. It allows for the rounding of bf16."""
COMPILED_VARIANTS = 256
"""torch's own limit is 8 for each function, which the norms of one model can pass."""
_CHECKER = ThreadPoolExecutor(1, "kernel check")
"""A check is asked for inside a layer, and this thread has none of its autocast, inference mode or checkpointing.

It stays alive: torch 2.11 can crash if the first thread that compiled has ended.
"""

Kernel = Callable[..., torch.Tensor]


def fault_of(
    kernel: Kernel,
    plain: Kernel,
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
    trains: bool,
) -> str | None:
    """Return why `kernel` cannot stand in for `plain`, or None if it can.

    Both get random inputs of these `shapes`, and `plain` gets them in fp32. If it `trains`, gradients count too.
    """

    def results(function: Kernel, given: torch.dtype) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)

        def drawn(shape: Sequence[int]) -> torch.Tensor:
            return torch.randn(tuple(shape), generator=generator).to(device, dtype).to(given)

        inputs = [drawn(shape).requires_grad_(trains) for shape in shapes]
        with torch.set_grad_enabled(trains):
            output = function(*inputs)
        return [
            output.detach(),
            *(torch.autograd.grad(output, inputs, drawn(output.shape)) if trains else ()),
        ]

    def compare() -> str | None:
        expected = results(plain, torch.float32)
        try:
            found = results(kernel, dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it is absent, or does not build or run on this card
            return f"{type(error).__name__}: {first_line(error)}"
        for number, (values, right) in enumerate(zip(found, expected, strict=True)):
            if not (gap := float((values - right).norm() / right.norm())) <= TOLERANCE:
                return f"its {'gradients' if number else 'values'} differ from the plain ones by {gap:.0%}"
        return None

    return _CHECKER.submit(compare).result()


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return `torch.compile` of a function, which serves every number of tokens."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    no_duck_shapes = partial(shapes.patch, use_duck_shape=False)  # type: ignore[attr-defined]
    inner = torch.compile(function, dynamic=True, **options)

    def call(*arguments: Any, **keywords: Any) -> Any:
        # With duck shapes, sizes that happen to be equal in the first call must stay so, or it compiles again.
        with config.patch(recompile_limit=COMPILED_VARIANTS), no_duck_shapes():
            return inner(*arguments, **keywords)

    return call
