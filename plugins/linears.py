"""Quicker linear layers on a CPU, for a model that only answers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from zoo.plugins.linear import matrix_of, watching

Forward = Callable[[torch.Tensor], torch.Tensor]


def take_over(module: Any, forward: Forward) -> None:
    """The weight is freed. What stands in has its shape and dtype, and any use of its values gives NaN."""
    hollow = module.weight.new_full((), torch.nan).expand_as(module.weight)
    module.forward, module.weight = forward, nn.Parameter(hollow, requires_grad=False)


def packed(matrix: torch.Tensor, bias: torch.Tensor | None) -> Forward:
    weight = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), None)
    return partial(_packed_product, weight, bias)


def _packed_product(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """These are the operators of torch's own compiler, with no promise of stability, so each is tried first."""
    generator = torch.Generator().manual_seed(0)
    matrix, bias, rows = (
        torch.randn(size, generator=generator).to(dtype) for size in ((80, 96), 80, (7, 96))
    )
    try:
        found = packed(matrix, bias)(rows)
    except (RuntimeError, AttributeError):
        return False
    expected = nn.functional.linear(rows.float(), matrix.float(), bias.float())
    return bool((found - expected).norm() <= max(1e-5, torch.finfo(dtype).eps) * expected.norm())


@torch.no_grad()
def pack(layers: nn.Module, exercise: Callable[[], object]) -> None:
    """Lay each weight out once, and not anew in every product. `exercise` runs the model."""
    called: dict[Any, None] = {}
    with watching(layers, lambda module, _inputs: called.setdefault(module)):
        exercise()
    for module in called:
        take_over(module, packed(matrix_of(module), module.bias))


def quickened(module: nn.Module, run: Callable[[torch.Tensor], object], example: torch.Tensor) -> nn.Module:
    """A frozen module, packed if it is on a CPU with AVX-512. `run` takes it through the `example`."""
    dtype = next(module.parameters()).dtype
    if example.is_cpu and torch.cpu.get_capabilities().get("avx512_f") and can_pack(dtype):
        pack(module, partial(run, example))
    return module
