"""Qwen3.5: three Gated DeltaNet layers to each attention layer."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.plugins import Base, Cut, Device, Readout, Torso, Training, hookimpl, load_model

if TYPE_CHECKING:
    import torch

    from zoo.plugins.batch import Batch, Ints

KERNELS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


class QwenTorso(Torso):
    causal = True
    packs = False  # no mask reaches DeltaNet's convolution or its recurrent state

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {**super().inputs(batch), "position_ids": self.tensor(batch.positions)}

    def run(self, **inputs: Any) -> torch.Tensor:
        if "full_attention" not in self.model.config.layer_types:
            # transformers cannot size a mask from a cache that has no attention layer, and none is needed.
            inputs["attention_mask"] = {"linear_attention": None}
        return super().run(**inputs)

    def encode(self, batch: Batch, positions: Ints) -> torch.Tensor:
        from zoo.plugins import encoding

        return encoding.forked(self, batch, positions)


@hookimpl
def zoo_claims() -> list[str]:
    return ["qwen3_5", "qwen3_5_text"]


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    import torch
    from transformers import Qwen3_5TextModel

    model = load_model(Qwen3_5TextModel, base, cut, dtype)
    if dtype != torch.float32 and not base.shapes_only:
        _restore_decay_rates(model, base)
    return QwenTorso(model, base)


def _restore_decay_rates(model: torch.nn.Module, base: Base) -> None:
    """`A_log` is stored in fp32 and exponentiated, so loading it in bf16 costs accuracy."""
    from safetensors import safe_open

    stored = {
        name.removeprefix("model.").removeprefix("language_model."): (name, path)
        for name, path in base.tensor_names().items()
    }
    for key, parameter in model.named_parameters():
        if key.endswith(".A_log"):
            name, path = stored[key]
            with safe_open(path, "pt") as tensors:
                parameter.data = tensors.get_tensor(name).float()


@hookimpl
def zoo_readout() -> Readout:
    return Readout(order_free=False)


@hookimpl
def zoo_training(device: Device) -> Training:
    if not device.name.startswith("cuda"):
        return Training()
    missing = []
    for module, package in KERNELS.items():
        try:
            import_module(module)
        except Exception:  # transformers also takes any failure to mean that the kernel is absent
            missing.append(package)
    notice = f"Qwen3.5 runs on plain torch without {' and '.join(missing)}; install decider-zoo[cuda]"
    return Training(notice=notice if missing else None)
