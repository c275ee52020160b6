"""The built-in methods."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import nn

from zoo.parts import llama_lora
from zoo.plugins import InputError, Torso, Training
from zoo.plugins.errors import DamageError
from zoo.plugins.linear import is_linear, is_transposed, matrix_of
from zoo.plugins.method import Method
from zoo.plugins.tensors import Tensors, read_tensors

PREFIX = "base_model.model."
CONFIG, WEIGHTS = "adapter/adapter_config.json", "adapter/adapter_model.safetensors"


class HeadMethod(Method):
    """Only the head trains. The torso stays frozen, so its states are computed once and stored."""

    is_frozen = True

    @classmethod
    def attach(
        cls, torso: Torso, settings: dict[str, Any], advice: Training, start: Self | None
    ) -> dict[str, nn.Parameter]:
        return {}


class FullMethod(Method):
    """All of the torso's weights train, or all but its table of token embeddings."""

    keys = fixed_keys = ("train_embeddings",)
    lr_factor = 0.2

    @classmethod
    def trains(cls, torso: Torso, name: str, settings: dict[str, Any]) -> bool:
        is_table = torso.model.get_parameter(name) is torso.model.get_input_embeddings().weight
        return settings["train_embeddings"] or not is_table


class LoraMethod(Method):
    """Each linear layer gains the update (alpha / rank) B A. The factors have PEFT's names and file layout.

    peft builds the layers that train. Loading does not import it: that would add a tenth to a cold start.
    """

    keys = ("lora_rank", "lora_alpha", "lora_layers", "lora_dropout")
    fixed_keys = ("lora_rank", "lora_alpha")

    @classmethod
    def of(cls, tensors: Tensors, alpha: float) -> Self:
        """The result that these factors make, if each has its partner."""
        if not tensors:
            raise InputError("the adapter holds no tensors")
        names = {key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in tensors}
        if odd := {_key(name, letter) for name in names for letter in "AB"} ^ tensors.keys():
            raise InputError(f"the tensor {min(odd)} is missing or out of place")
        settings = {"lora_rank": len(tensors[_key(min(names), "A")]), "lora_alpha": alpha}
        return cls({key: tensors[key].float() for key in sorted(tensors)}, settings)

    @property
    def factors(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """A [rank, inputs] and B [outputs, rank], by the name of the module in the torso."""
        names = sorted({key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in self.tensors})
        return {name: (self.tensors[_key(name, "A")], self.tensors[_key(name, "B")]) for name in names}

    def only(self, modules: Sequence[str]) -> Self:
        """The same with the factors of these modules alone."""
        keys = [_key(name, letter) for name in modules for letter in "AB"]
        return type(self)({key: self.tensors[key] for key in keys}, self.settings)

    @property
    def scale(self) -> float:
        return self.settings["lora_alpha"] / self.settings["lora_rank"]

    def update(self, module: str) -> torch.Tensor:
        """What is added to a module's weight, as [outputs, inputs]."""
        return (self.scale * self.tensors[_key(module, "B")]) @ self.tensors[_key(module, "A")]

    def layers(self, model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor, torch.Tensor]]:
        """Each adapted layer's name, module, A and B. The layer must exist, in the shape of its update."""
        found = dict(model.named_modules())
        for name, (down, up) in self.factors.items():
            if name not in found or not is_linear(found[name]):
                raise InputError(f"the adapter has weights for {name}, which the base lacks")
            if matrix_of(found[name]).shape != (len(up), down.shape[1]):
                raise InputError(f"the adapter's weights for {name} do not fit the base")
            yield name, found[name], down, up

    def updated(
        self, model: nn.Module, original: Callable[[str], torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, module, _, _ in self.layers(model):
            weight = original(f"{name}.weight")
            update = self.update(name).to(weight.device)
            yield f"{name}.weight", (update.T.contiguous() if is_transposed(module) else update).add_(weight)

    def attach_to(self, model: nn.Module) -> None:
        for _, module, down, up in self.layers(model):
            weight = module.get_parameter("weight")
            module.forward = partial(
                _adapted, module.forward, down.to(weight), up.to(weight), self.scale, nn.Identity()
            )

    @classmethod
    def attach(
        cls, torso: Torso, settings: dict[str, Any], advice: Training, start: Self | None
    ) -> dict[str, nn.Parameter]:
        from peft import LoraConfig, inject_adapter_in_model

        model, trained, factors = torso.model, {}, {}
        targets = [name for name, *_ in start.layers(model)] if start else _targets(torso, advice, settings)
        config = LoraConfig(
            r=settings["lora_rank"],
            lora_alpha=settings["lora_alpha"],
            lora_dropout=settings["lora_dropout"],
            target_modules=targets,
            fan_in_fan_out=is_transposed(model.get_submodule(targets[0])),
        )
        inject_adapter_in_model(config, model)
        model.eval()  # the torso's own dropout stays off
        for name in targets:
            layer = model.get_submodule(name)
            down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
            for key, factor in ((_key(name, "A"), down), (_key(name, "B"), up)):
                value = start.tensors[key] if start else factor.data
                factor.data = value.to(torso.device, torch.float32, copy=True)
                trained[key] = factor.requires_grad_()
            dropout = layer.lora_dropout.default.train()
            layer.forward = partial(_adapted, layer.base_layer, down, up, layer.scaling["default"], dropout)
            factors[layer] = down, up
        if torso.device.type == "cpu" and not settings["lora_dropout"]:
            for layer in torso.layers:
                llama_lora.fuse(layer, factors, settings["lora_alpha"] / settings["lora_rank"])
        return trained

    @classmethod
    def average(cls, members: Sequence[Self]) -> Self:
        """Factors side by side multiply out to the sum of the updates; each B carries its member's share."""
        scale, tensors = members[0].scale, Tensors()
        for name in members[0].factors:
            downs, ups = ([member.tensors[_key(name, letter)] for member in members] for letter in "AB")
            shares = [
                up * member.scale / scale / len(members) for up, member in zip(ups, members, strict=True)
            ]
            tensors |= {_key(name, "A"): torch.cat(downs), _key(name, "B"): torch.cat(shares, dim=1)}
        return cls.of(tensors, scale * sum(member.settings["lora_rank"] for member in members))

    def save(self, folder: Path, base: str) -> None:
        config = {"peft_type": "LORA", "task_type": "FEATURE_EXTRACTION", "base_model_name_or_path": base}
        sizes = {"r": self.settings["lora_rank"], "lora_alpha": self.settings["lora_alpha"]}
        (folder / CONFIG).parent.mkdir(exist_ok=True)
        text = json.dumps(
            {**config, **sizes, "target_modules": list(self.factors)}, indent=2, ensure_ascii=False
        )
        (folder / CONFIG).write_text(text + "\n", encoding="utf-8", newline="\n")
        save_file(
            {key: value.contiguous() for key, value in self.tensors.items()},
            folder / WEIGHTS,
            {"format": "pt"},
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        config, tensors = json.loads((folder / CONFIG).read_bytes()), read_tensors(folder / WEIGHTS)
        try:
            adapter = cls.of(tensors, config["lora_alpha"])
            if missing := set(config["target_modules"]) - adapter.factors.keys():
                raise InputError(f"the tensors of {min(missing)} are missing")
        except InputError as error:
            raise DamageError(f"{folder / WEIGHTS}: {error}") from None
        return adapter


def _key(module: str, letter: str) -> str:
    return f"{PREFIX}{module}.lora_{letter}.weight"


def _targets(torso: Torso, advice: Training, settings: dict[str, Any]) -> list[str]:
    """The full names of the modules to adapt. An ending that matches nothing is an error: peft would pass over it."""
    names = [
        name for name, module in torso.layers.named_modules(prefix=torso.layers_path) if is_linear(module)
    ]
    for ending in advice.targets or ():
        if not any(name.endswith(f".{ending}") for name in names):
            raise InputError(
                f"the LoRA target {ending!r} matches no linear layer; fix the `zoo_training` hook"
            )
    if not names:
        raise InputError(f"{torso.base.source} has no linear layers for LoRA to adapt")
    depth = min([len(torso.layers), *torso.taps])
    frozen = tuple(
        f"{torso.layers_path}.{layer}." for layer in range(depth - (settings["lora_layers"] or depth))
    )
    endings = tuple(f".{ending}" for ending in advice.targets or ()) or ""
    return [name for name in names if name.endswith(endings) and not name.startswith(frozen)]


def _adapted(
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
    narrow = nn.functional.linear(dropout(rows), down.to(rows.dtype))
    return output.addmm_(narrow, up.T.to(output.dtype), alpha=scale).view(*inputs.shape[:-1], -1)
