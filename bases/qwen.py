"""Qwen3.5: three Gated DeltaNet layers to each attention layer."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from zoo.plugins import (
    Base,
    Cut,
    Device,
    Features,
    Frame,
    Readout,
    Torso,
    Tower,
    Training,
    hookimpl,
    load_model,
    read_config,
)
from zoo.plugins.vision import OwnTower

if TYPE_CHECKING:
    import torch

    from zoo.plugins.batch import Batch

MOST_GRAPHED_PIECES = 64
"""Each has a recurrent state of a megabyte."""


class QwenTorso(Torso):
    causal = True
    packs = True
    is_recurrent = True

    def prepare(self, device: str) -> None:
        from zoo.bases._deltanet import PackedDeltaNet, ShiftedConv

        super().prepare(device)
        for layer in self.layers:
            if hasattr(layer, "linear_attn"):
                layer.linear_attn.__class__ = PackedDeltaNet
                layer.linear_attn.conv1d.__class__ = ShiftedConv

    def form(self, batch: Batch) -> tuple[int, int] | None:
        """A graph has room for so many trunks, branches and leaves, in so many levels."""
        from zoo.bases._deltanet import pieces_of

        pieces = pieces_of(batch, 1, is_fixed=True)
        room = len(pieces["parents"])
        return (room, pieces["levels"]) if room <= MOST_GRAPHED_PIECES else None

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Positions have a text axis and three rotary ones. An image advances those by its longer side."""
        import numpy as np

        if not batch.images:
            inputs = super().inputs(batch)
            return {**inputs, "position_ids": inputs["position_ids"][:, None].repeat(1, 4)}
        axes = np.repeat(batch.positions[:, None], 4, axis=1)
        for start, image in batch.images:
            if image.grid:
                stop, end_of_tree = start + len(image.values), batch.bounds[batch.tree[start] + 1]
                axes[start:stop, 1:] = axes[start, 1] + np.indices((1, *image.grid)).reshape(3, -1).T
                axes[stop:end_of_tree, 1:] += max(image.grid) - len(image.values)
        return {**super().inputs(batch), "position_ids": self.tensor(axes)}

    def traced_recurrence(self, *arguments: Any) -> torch.Tensor:
        from zoo.bases._traced_deltanet import recurrence

        return recurrence(*arguments)

    def run(self, **inputs: Any) -> torch.Tensor:
        inputs["position_ids"] = inputs["position_ids"].permute(2, 0, 1)
        return super().run(**inputs)


class QwenTower(OwnTower):
    @property
    def frame(self) -> Frame:
        config = self.base.config
        return Frame([config["vision_start_token_id"]], [config["vision_end_token_id"]])

    def load(self, config: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        # The Pillow processor: torchvision resizes differently, enough to flip close answers.
        from transformers import Qwen2VLImageProcessorPil, Qwen3_5VisionModel

        vision = config.vision_config
        defaults = {
            "patch_size": vision.patch_size,
            "merge_size": vision.spatial_merge_size,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"shortest_edge": 65536, "longest_edge": 16777216},
        }
        prefix = self.base.prefix_of("patch_embed.proj.weight")
        model = load_model(Qwen3_5VisionModel, self.base, Cut(vision, vision.depth), dtype, prefix)
        return Qwen2VLImageProcessorPil.from_dict(defaults | self.processor_settings), model

    def encode(self, model: Any, inputs: Any) -> Features:
        grid = inputs["image_grid_thw"]
        height, width = (grid[0, 1:] // model.spatial_merge_size).tolist()
        return Features(model(inputs["pixel_values"], grid_thw=grid).pooler_output, (height, width))


@hookimpl
def zoo_claims() -> list[str]:
    return ["qwen3_5", "qwen3_5_text"]


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    import torch
    from transformers import Qwen3_5TextModel

    # transformers finds the text model inside a generating model, but not inside a bare multimodal torso.
    can_list = not base.shapes_only and base.weights[0].suffix == ".safetensors"
    is_bare = can_list and "language_model.embed_tokens.weight" in base.tensor_names()
    model = load_model(Qwen3_5TextModel, base, cut, dtype, "language_model." if is_bare else None)
    if dtype != torch.float32 and not base.shapes_only:
        _restore_decay_rates(model, base)
    return QwenTorso(model, base)


def _restore_decay_rates(model: torch.nn.Module, base: Base) -> None:
    """Read `A_log` again in fp32. It is exponentiated, so rounding it to bf16 costs accuracy."""
    for key, parameter in model.named_parameters():
        if key.endswith(".A_log"):
            parameter.data = base.tensor(base.prefix_of("embed_tokens.weight") + key).float()


@hookimpl
def zoo_tower(base: Base) -> Tower | None:
    return QwenTower(base) if QwenTower.is_in(base) else None


@hookimpl
def zoo_readout() -> Readout:
    """Each hidden option would need a recurrent state of its own, which is a megabyte a layer."""
    return Readout(order_free=False)


@hookimpl
def zoo_training(base: Base, device: Device) -> Training:
    if not device.name.startswith("cuda") or device.dtype == "fp32":
        return Training()
    import torch

    from zoo.bases._deltanet import Use, kernel_fault, notice

    # These two causes need no config, which `zoo doctor` would have to download.
    if not find_spec("fla"):
        return Training(notice=notice(f"{ModuleNotFoundError.__name__}: No module named 'fla'"))
    if not torch.cuda.is_available():
        return Training(notice=notice("it needs a CUDA GPU, and none is visible"))
    config = read_config(base).get_text_config()
    keys = config.linear_num_key_heads, config.linear_key_head_dim
    values = config.linear_num_value_heads, config.linear_value_head_dim
    dtype = torch.bfloat16 if device.dtype == "bf16" else torch.float16
    fault = kernel_fault(Use(keys, values, dtype, torch.device(device.name), trains=True))
    return Training(notice=fault and notice(fault))
