"""torch's linear layers in 8-bit integers, on a CPU, as `rounding` prepares them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from zoo.parts.rounding import FEWEST_OUTPUTS, INPUT_LEVELS, NARROW, ZERO, Channels, Preparation
from zoo.plugins.linear import matrix_of, watching
from zoo.plugins.linears import take_over

WEIGHT_LEVELS = NARROW.weight_levels
"""They are the same on every CPU, because a package stores the check of these layers."""


class Rounder:
    """Rounds one tensor, once for all the layers that read it."""

    def __init__(self, sample: torch.Tensor) -> None:
        self.channels = Channels(sample.reshape(-1, sample.shape[-1]).numpy())
        self.readers: list[Any] = []
        self._kept: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def convert_readers(self) -> None:
        matrices = [matrix_of(module).detach().numpy() for module in self.readers]
        preparation = Preparation(self.channels, matrices, NARROW)
        self.gain, self.mixer = torch.from_numpy(preparation.gain), torch.from_numpy(preparation.mixer)
        self.shift = -torch.from_numpy(preparation.centre) * self.gain
        for module, matrix in zip(self.readers, matrices, strict=True):
            codes, steps, bias = map(torch.from_numpy, preparation.rounded(matrix))
            bias = bias if module.bias is None else bias + module.bias
            is_last = module is self.readers[-1]
            take_over(module, partial(self._forward, _integer_product(codes, steps), bias, is_last))

    def _forward(
        self, product: Callable[..., torch.Tensor], bias: torch.Tensor, is_last: bool, inputs: torch.Tensor
    ) -> torch.Tensor:
        if not self._kept or self._kept[0] is not inputs:
            scaled = torch.addcmul(self.shift, inputs, self.gain)
            rows = (scaled.reshape(-1, len(self.mixer)) @ self.mixer).view(-1, len(self.gain))
            sizes = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
            steps = sizes.clamp_min_(1e-20) / INPUT_LEVELS
            self._kept = inputs, rows.mul_(1 / steps).add_(ZERO + 0.5).to(torch.uint8), steps
        _, codes, steps = self._kept
        if is_last:
            self._kept = None
        output = product(codes)
        return torch.addcmul(bias, output, steps, out=output).view(*inputs.shape[:-1], -1)


def _integer_product(weights: torch.Tensor, steps: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    packed, zeros = torch.ops.onednn.qlinear_prepack(weights, None), torch.zeros(len(steps), dtype=torch.long)
    return lambda codes: torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, ZERO, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def is_available() -> bool:
    """Whether this CPU's kernel gives exact sums, even for the largest values."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(-WEIGHT_LEVELS, WEIGHT_LEVELS + 1, (48, 64), generator=generator)
    codes = torch.randint(0, 256, (9, 64), generator=generator)
    weights[0], codes[0] = WEIGHT_LEVELS, 255
    try:
        found = _integer_product(weights.to(torch.int8), torch.ones(48))(codes.to(torch.uint8))
    except (RuntimeError, AttributeError):
        return False
    return torch.equal(found, ((codes - ZERO) @ weights.T).float())


@torch.no_grad()
def quantise(layers: nn.Module, exercise: Callable[[], object]) -> None:
    """`exercise` runs the model on a sample of text, from which the uneven channels are learned."""
    rounders: dict[Any, Rounder] = {}
    latest: list[Any] = [None, None]

    def on_call(module: nn.Module, inputs: torch.Tensor) -> None:
        if module not in rounders and len(matrix_of(module)) >= FEWEST_OUTPUTS:
            if inputs is not latest[0]:
                latest[:] = inputs, Rounder(inputs)
            rounders[module] = latest[1]
            rounders[module].readers.append(module)

    with watching(layers, on_call):
        exercise()
    for rounder in dict.fromkeys(rounders.values()):
        rounder.convert_readers()
