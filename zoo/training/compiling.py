"""`torch.compile` for the parts of a layer that are many small passes over memory: norms, the MLP and convolutions.

Attention has kernels of its own. All layers share each compiled part, and torch keeps those in its cache on disk.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from zoo.plugins import Device, kernels
from zoo.plugins.errors import first_line
from zoo.progress import logger

PARTS = ("MLP", "LayerFF", "RMSNorm", "RMSNormGated", "ShiftedConv")
WORTHWHILE_FLOPS = 5e16
"""Some minutes of a large GPU, which repay the minute or so that compiling takes."""
TOLERANCE = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}


def is_worthwhile(flops: float, device: Device) -> bool:
    """On a CPU, matrix products leave it too little to gain."""
    return device.name.startswith("cuda") and flops >= WORTHWHILE_FLOPS


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child).__name__.endswith(PARTS) else _parts(child)


def compile_parts(layers: nn.Module, gradients: Callable[[], Sequence[torch.Tensor]], dtype: str) -> bool:
    """Keep the compiled parts only if `gradients` gives what it gave before. Returns whether they are kept."""
    parts = [part for part in _parts(layers) if "forward" not in vars(part)]
    if not parts:
        return False

    device = next(layers.parameters()).device

    def flat() -> torch.Tensor:
        with torch.random.fork_rng(
            [device] if device.type == "cuda" else []
        ):  # so both drop out the same values
            return torch.cat([values.flatten() for values in gradients()])

    plain = flat()
    for part in parts:
        part.forward = kernels.compiled(part.forward, options={"fallback_random": True})
    try:
        if (flat() - plain).norm() <= TOLERANCE[dtype] * plain.norm():
            return True
        cause = "its gradients differ from the plain ones"
    except Exception as error:  # no compiler, or one that fails on this model
        cause = first_line(error)
    for part in parts:
        del part.forward
    logger.info(f"Training without torch.compile: {cause}")
    return False
