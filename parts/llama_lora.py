"""A Llama layer with LoRA for training on a CPU, with its backward pass written out.

Autograd's own makes passes over memory that are not needed: it widens each norm to fp32, and makes a new tensor
for each term of a sum.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from zoo.plugins import linears
from zoo.plugins.gpu_plan import GpuPlan

PROJECTIONS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
"""A layer's linear layers, grouped by the input that they share."""
MOST_PACKED_BYTES = 16 << 20
"""A layer with weights up to this size keeps two more copies of them, laid out for the products of each direction."""

Projection = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]


def fuse(layer: Any, factors: Mapping[nn.Module, tuple[nn.Parameter, nn.Parameter]], scale: float) -> None:
    """Take over a layer's training, if it is Llama's and `factors` has an A and a B for each of its linear layers."""
    if type(layer).__name__ != "LlamaDecoderLayer" or layer.mlp.config.hidden_act != "silu":
        return
    groups: list[list[Any]] = [list(map(layer.get_submodule, names)) for names in PROJECTIONS]
    if all(linear in factors and linear.bias is None for group in groups for linear in group):
        weights = [[linear.weight for linear in group] for group in groups]
        is_small = sum(weight.nbytes for group in weights for weight in group) <= MOST_PACKED_BYTES
        dtype = weights[0][0].dtype
        kind = _Packed if is_small and dtype == torch.bfloat16 and linears.can_pack(dtype) else _Frozen
        projections = [
            partial(_project, list(map(kind, own)), [factors[linear] for linear in group], scale)
            for group, own in zip(groups, weights, strict=True)
        ]
        layer.forward = partial(_forward, layer, layer.forward, projections)


def _forward(
    layer: Any,
    plain: Callable[..., torch.Tensor],
    projections: Sequence[Projection],
    states: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    # transformers checkpoints a layer inside its own `forward`.
    if not torch.is_grad_enabled() or layer.gradient_checkpointing or isinstance(options["plan"], GpuPlan):
        return plain(states, **options)
    (to_heads, from_heads, widen, narrow), attention = projections, layer.self_attn
    states, (cos, sin) = states.squeeze(0), (x[0, :, None] for x in options["position_embeddings"])
    query, key, value = (
        x.unflatten(1, (-1, attention.head_dim)) for x in to_heads(_Norm.apply(states, layer.input_layernorm))
    )
    vectors = (
        x[None].transpose(1, 2) for x in (_Rotary.apply(query, cos, sin), _Rotary.apply(key, cos, sin), value)
    )
    attended = options["plan"].attend(attention, *vectors, attention.scaling, None)
    states = states + from_heads(attended.reshape(len(states), -1))[0]
    gate, up = widen(_Norm.apply(states, layer.post_attention_layernorm))
    return (states + narrow(_Gated.apply(gate, up))[0])[None]


class _Frozen:
    """A frozen weight's two products."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows @ self.weight.T

    def add_backward(self, total: torch.Tensor, pull: torch.Tensor) -> None:
        total.addmm_(pull, self.weight)


class _Packed(_Frozen):
    @cached_property
    def _products(self) -> list[linears.Forward]:
        return [linears.packed(matrix, None) for matrix in (self.weight, self.weight.T)]

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self._products[0](rows)

    def add_backward(self, total: torch.Tensor, pull: torch.Tensor) -> None:
        total += self._products[1](pull)


def _project(
    weights: list[_Frozen], factors: list[Any], scale: float, rows: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    downs, ups = zip(*factors, strict=True)
    return _Adapted.apply(rows, weights, scale, *downs, *ups)


class _Adapted(torch.autograd.Function):
    """Frozen linear layers that share their input, [tokens, width], each with its update. The A's share a product."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: Any, scale: float, *factors: torch.Tensor) -> Any:
        ctx.weights, ctx.scale, count = weights, scale, len(weights)
        down, ups = torch.cat(factors[:count]).to(rows.dtype), [up.to(rows.dtype) for up in factors[count:]]
        narrow = rows @ down.T
        ctx.save_for_backward(rows, narrow, down, *ups)
        return tuple(
            weight.forward(rows).addmm_(part, up.T, alpha=scale)
            for weight, part, up in zip(weights, narrow.chunk(count, dim=1), ups, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *pulls: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, narrow, down, *ups = ctx.saved_tensors
        parts = (narrow * ctx.scale).chunk(len(ups), dim=1)
        on_narrow, on_ups = [], []
        for pull, part, up in zip(pulls, parts, ups, strict=True):
            on_narrow.append(pull @ up)
            on_ups.append(pull.T @ part)
        together, on_rows = torch.cat(on_narrow, dim=1).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            on_rows = together @ down
            for pull, weight in zip(pulls, ctx.weights, strict=True):
                weight.add_backward(on_rows, pull)
        return on_rows, None, None, *(together.T @ rows).chunk(len(ups)), *on_ups


class _Gated(torch.autograd.Function):
    """SwiGLU. It computes the activation again in the backward pass, which saves an eighth of a layer's memory."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(pull * up, gate), nn.functional.silu(gate).mul_(pull)


class _Norm(torch.autograd.Function):
    """A frozen RMS norm of [tokens, width], by the fused kernels of two other norms. A CPU has none for this one."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, norm: Any) -> torch.Tensor:
        square = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square_() / rows.shape[1]
        ctx.norm = norm
        ctx.save_for_backward(rows, square)
        # To a batch norm, each token is a channel with a mean of zero.
        unit = nn.functional.batch_norm(
            rows[None], torch.zeros_like(square), square, eps=norm.variance_epsilon
        )
        return unit[0].mul_(norm.weight)

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> tuple[torch.Tensor, None]:
        (rows, square), weight = ctx.saved_tensors, ctx.norm.weight
        factor = (square + ctx.norm.variance_epsilon).rsqrt()[:, None]
        centred = torch.ops.aten.native_layer_norm_backward(
            pull,
            rows,
            weight.shape,
            torch.zeros_like(factor),
            factor,
            weight.float(),
            None,
            (True, False, False),
        )[0]
        mean = factor * (pull @ weight[:, None]) / len(weight)  # which a layer norm's gradient takes away
        return centred.add_(mean.to(rows.dtype)), None


class _Rotary(torch.autograd.Function):
    """Rotary positions for [tokens, heads, size]. The gradient turns the other way."""

    @staticmethod
    def forward(ctx: Any, vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(vectors, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(pull, cos, sin, -1), None, None


def _turned(vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: int) -> torch.Tensor:
    half = vectors.shape[-1] // 2
    signed = torch.cat([sin[..., :half] * -sign, sin[..., half:] * sign], dim=-1)
    return vectors.roll(half, -1).mul_(signed).addcmul_(vectors, cos)
