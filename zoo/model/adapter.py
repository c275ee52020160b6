"""A LoRA adapter as plain tensors, in PEFT's file layout."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import nn

from zoo.files import write_json
from zoo.model.tensors import Tensors, read_tensors
from zoo.plugins.errors import DamageError, InputError

PREFIX = "base_model.model."
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def is_transposed(module: nn.Module) -> bool:
    """transformers' `Conv1D` is a linear layer that stores its weight as inputs by outputs."""
    return type(module).__name__ == "Conv1D"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def matrix_of(module: nn.Module) -> torch.Tensor:
    """A linear layer's weight, as outputs by inputs."""
    weight = module.get_parameter("weight")
    return weight.T if is_transposed(module) else weight


def adapted(
    linear: Callable[[torch.Tensor], torch.Tensor],
    down: torch.Tensor,
    up: torch.Tensor,
    scale: float,
    dropout: Callable[[torch.Tensor], torch.Tensor],
    inputs: torch.Tensor,
) -> torch.Tensor:
    """A linear layer plus its update. The product adds itself to the output, which spares three passes over it."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = linear(rows)
    narrow = nn.functional.linear(dropout(rows), down)
    return output.addmm_(narrow, up.T.to(output.dtype), alpha=scale).view(*inputs.shape[:-1], -1)


@dataclass(frozen=True)
class Adapter:
    """For each module, named from the text torso, the factors A and B of the update (alpha / rank) B A."""

    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]
    alpha: float

    @property
    def rank(self) -> int:
        return len(next(iter(self.factors.values()))[0])

    def update(self, name: str) -> torch.Tensor:
        down, up = self.factors[name]
        return (self.alpha / self.rank * up) @ down

    def modules(self, model: nn.Module) -> dict[str, nn.Module]:
        """The adapted modules of a model. Each must exist, in the shape of its update."""
        found = dict(model.named_modules())
        for name, (down, up) in self.factors.items():
            if name not in found or not is_linear(found[name]):
                raise InputError(f"the adapter has weights for {name}, which the base lacks")
            if matrix_of(found[name]).shape != (len(up), down.shape[1]):
                raise InputError(f"the adapter's weights for {name} do not fit the base")
        return {name: found[name] for name in self.factors}

    @torch.no_grad()
    def merge_into(self, model: nn.Module) -> None:
        for name, module in self.modules(model).items():
            weight = module.get_parameter("weight")
            update = self.update(name).to(weight.device)
            # A weight mapped from a file may be unaligned, which changes the last bits of its products.
            if getattr(weight, "is_borrowed", False) or weight.data_ptr() % 64:
                weight.data = weight.clone()
            weight.add_(update.T if is_transposed(module) else update)

    def attach_to(self, model: nn.Module) -> None:
        """Add the update to each module's output, and leave its weight alone, for other models to share."""
        for name, module in self.modules(model).items():
            weight, (down, up) = module.get_parameter("weight"), self.factors[name]
            update = down.to(weight), up.to(weight), self.alpha / self.rank, nn.Identity()
            module.forward = partial(adapted, module.forward, *update)

    def tensors(self) -> Tensors:
        return {
            f"{PREFIX}{name}.lora_{letter}.weight": factor.contiguous()
            for name, pair in self.factors.items()
            for letter, factor in zip("AB", pair, strict=True)
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, alpha: float) -> Self:
        names = sorted({key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in tensors})
        keys = {name: [f"{PREFIX}{name}.lora_{letter}.weight" for letter in "AB"] for name in names}
        if odd := {key for pair in keys.values() for key in pair} ^ tensors.keys():
            raise InputError(f"the tensor {min(odd)} is missing or out of place")
        if not names:
            raise InputError("the adapter holds no tensors")
        factors = {name: (tensors[a].float(), tensors[b].float()) for name, (a, b) in keys.items()}
        return cls(factors, alpha)

    def save(self, folder: Path, base: str) -> None:
        config = {"peft_type": "LORA", "task_type": "FEATURE_EXTRACTION", "base_model_name_or_path": base}
        config_of_factors = {"r": self.rank, "lora_alpha": self.alpha, "target_modules": sorted(self.factors)}
        write_json(folder / CONFIG, config | config_of_factors)
        save_file(self.tensors(), folder / WEIGHTS, {"format": "pt"})

    @classmethod
    def read(cls, folder: Path) -> Self:
        config, tensors = json.loads((folder / CONFIG).read_bytes()), read_tensors(folder / WEIGHTS)
        try:
            adapter = cls.from_tensors(tensors, config["lora_alpha"])
            if missing := set(config["target_modules"]) - adapter.factors.keys():
                raise InputError(f"the tensors of {min(missing)} are missing")
        except InputError as error:
            raise DamageError(f"{folder / WEIGHTS}: {error}") from None
        return adapter
