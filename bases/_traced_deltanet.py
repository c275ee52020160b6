"""Qwen3.5's convolution and recurrence in an ONNX graph, with ONNX Runtime's operator for the delta rule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional


def recurrence(
    inputs: Mapping[str, torch.Tensor], layer: Any, qkv: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor
) -> torch.Tensor:
    """The outputs [tokens, heads, size]: first of the trunks, and then of the branches from their trunks' states."""
    weight, shifted = layer.conv1d.weight[:, 0], qkv
    mixed = qkv * weight[:, -1]
    for back in range(2, layer.conv_kernel_size + 1):
        shifted = _rows(shifted, inputs["earlier"])
        mixed = mixed + shifted * weight[:, -back]
    query, key, value = functional.silu(mixed).split([layer.key_dim, layer.key_dim, layer.value_dim], dim=1)
    heads, size = layer.num_v_heads, layer.head_k_dim

    def unit(values: torch.Tensor) -> torch.Tensor:
        values = values.unflatten(1, (-1, size))
        values = values * (values.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return values.repeat_interleave(heads // layer.num_k_heads, dim=1).flatten(1)

    def run(index: torch.Tensor, state: torch.Tensor | None) -> Any:
        """Padding has no decay and writes nothing, so it leaves a state as it is."""
        queries, keys, values, decays, rates = (_rows(part, index) for part in parts)
        return torch.onnx.ops.symbolic_multi_out(
            "com.microsoft::LinearAttention",
            [queries, keys, values, state, decays, rates],
            {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "gated_delta", "scale": size**-0.5},
            dtypes=[value.dtype] * 2,
            shapes=[values.shape, [index.shape[0], heads, size, layer.head_v_dim]],
            version=1,
        )

    parts = unit(query), unit(key), value, decay, rate
    of_trunks, states = run(inputs["trunks"], None)
    of_branches, _ = run(inputs["branches"], states.index_select(0, inputs["branch_trees"]))
    outputs = torch.cat([of_trunks.flatten(0, 1), of_branches.flatten(0, 1)])
    return outputs.index_select(0, inputs["part_places"]).unflatten(1, (heads, -1))


def _rows(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Rows of [tokens, width], with zeros for -1."""
    return functional.embedding(index + 1, functional.pad(values, (0, 0, 1, 0)))
