"""Named tensors: reading them strictly, checking them, averaging them, and sending them to a device."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from zoo.plugins.errors import DamageError

Tensors = dict[str, torch.Tensor]


def read_tensors(path: Path) -> Tensors:
    try:
        tensors = load(path.read_bytes())
    except (SafetensorError, FileNotFoundError) as error:
        raise DamageError(f"{path}: {error}") from None
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DamageError(f"{path}: the tensor {name} holds NaN or infinity")
    return tensors


def check_fit(module: torch.nn.Module, tensors: Tensors, where: Path | str) -> None:
    expected = {(name, tensor.shape) for name, tensor in module.state_dict().items()}
    if odd := expected ^ {(name, tensor.shape) for name, tensor in tensors.items()}:
        raise DamageError(f"{where}: the tensor {min(odd)[0]} is missing, unexpected or of another shape")


def snapshot(module: torch.nn.Module) -> Tensors:
    return {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}


def mean_of(members: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([member[name] for member in members]).mean(dim=0) for name in members[0]}


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting. From ordinary memory, a copy to a CUDA device first waits for all its queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
