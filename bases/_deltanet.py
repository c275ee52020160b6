"""Qwen3.5's Gated DeltaNet over a packed batch.

No mask reaches its convolution or its recurrent state. So its projections run on the packed tokens, and the
rest runs on pieces of the trees, each of which continues from the tokens and the state that come before it.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from zoo.bases._delta_rule import CHUNK, KernelRule, PackedRule, plain_rule, rows_of
from zoo.plugins import gpu_plan, kernels
from zoo.plugins.attention import Plan
from zoo.plugins.batch import Batch, Ints, Tree
from zoo.plugins.encoding import padded_groups
from zoo.plugins.gpu_plan import GpuPlan

GROUP_TOKENS = {"cpu": 256, "gpu": 16384}
"""On a CPU, few enough that a group's values stay in cache."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive tokens of one trunk, branch or leaf."""

    tokens: Ints
    before: Ints
    """The tokens that the convolution reaches back to; -1 before the start of the tree."""
    parent: "Piece | None" = None

    def __len__(self) -> int:
        return len(self.tokens)


def _levels(batch: Batch, reach: int, longest: int) -> list[list[Piece]]:
    """Return the pieces, grouped by how many stand before them in their tree."""
    levels: dict[int, list[Piece]] = defaultdict(list)

    def follow(tokens: Ints, piece: Piece | None, level: int) -> tuple[Piece | None, int]:
        for start in range(0, len(tokens), longest):
            before = np.concatenate([piece.before, piece.tokens])[-reach:] if piece else np.full(reach, -1)
            piece = Piece(tokens[start : start + longest], before, piece)
            levels[level].append(piece)
            level += 1
        return piece, level

    for trunk, branches in batch.parts():
        if len(branches) == 1:
            trunk, branches = trunk[:0], [np.concatenate([trunk, *branches])]
        end_of_trunk = follow(trunk, None, 0)
        for branch in branches:
            opening, *leaves = np.split(branch, np.flatnonzero(np.diff(batch.leaf[branch], prepend=0)))
            end_of_opening = follow(opening, *end_of_trunk)
            for leaf in leaves:  # what follows hidden options meets them in the attention layers alone
                follow(leaf, *end_of_opening)
    return list(levels.values())


def _padded_length(length: int) -> tuple[int]:
    """Return a length that gives the delta rule the same chunks, whatever the piece's neighbours are."""
    chunk = CHUNK["cpu"]
    return (length + -length % (chunk if length > chunk else chunk // 4),)


class Lineage:
    """A lineage arranges a batch as groups of right-padded pieces, parents first. A pass's layers share one."""

    def __init__(self, plan: Plan, reach: int) -> None:
        size = GROUP_TOKENS["cpu" if plan.device.type == "cpu" else "gpu"]
        self.groups = [
            sized
            for level in _levels(plan.batch, reach, size)
            for sized in padded_groups(level, size, plan.device, _padded_length)
        ]
        self.children = defaultdict[Piece | None, int](int)
        windows, tokens = [], []
        for length, group in self.groups:
            for piece in group:
                self.children[piece.parent] += 1
                tokens.append(np.pad(piece.tokens, (0, length - len(piece)), constant_values=-1))
                windows += [piece.before, tokens[-1]]
        padded = np.concatenate(tokens)
        slots = np.argsort(padded)[-len(plan.batch) :]
        self.windows, self.tokens, self.slots = (
            torch.from_numpy(index).to(plan.device) for index in (np.concatenate(windows), padded, slots)
        )
        self.sizes = [len(group) * length for length, group in self.groups]
        self.window_sizes = [len(group) * (length + reach) for length, group in self.groups]

    def __call__(
        self, layer: Any, mixed: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor
    ) -> torch.Tensor:
        """Convolve `mixed`, [tokens, channels], and run the rule on it. The output is [tokens, heads, size]."""
        parts = zip(
            self.groups,
            rows_of(mixed, self.windows).split(self.window_sizes),
            *(rows_of(values, self.tokens).split(self.sizes) for values in (decay, rate)),
            strict=True,
        )
        ends: dict[Piece | None, torch.Tensor] = {}
        conv, waiting, outputs = layer.conv1d, self.children.copy(), []
        for (length, group), window, decays, rates in parts:
            # As an image one row high, the channels stay last, which is the quick layout.
            image = window.view(len(group), 1, -1, window.shape[1]).permute(0, 3, 1, 2)
            convolved = functional.silu(functional.conv2d(image, conv.weight[:, :, None], groups=conv.groups))
            output, end = plain_rule(
                *_vectors(layer, convolved.permute(0, 2, 3, 1)[:, 0]),
                g=decays.view(len(group), length, -1),
                beta=rates.view(len(group), length, -1),
                initial_state=torch.stack([ends[piece.parent] for piece in group])
                if group[0].parent
                else None,
            )
            for piece, state in zip(group, end, strict=True):
                ends[piece] = state
                waiting[piece.parent] -= 1
            ends = {piece: state for piece, state in ends.items() if waiting[piece]}
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.slots)


def _vectors(layer: Any, convolved: torch.Tensor) -> list[torch.Tensor]:
    """Split the channels into queries, keys and values, each [..., heads, size]."""
    parts = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    return [part.unflatten(-1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


# On a GPU


def pieces_of(batch: Batch, reach: int, is_fixed: bool) -> dict[str, Any]:
    """Return the pieces as sequences that lie end to end, as they do in the batch, with empty ones behind them.

    `parents`, [sequences], and `earlier`, [reach, tokens], are the piece and the tokens that come before each. Where
    there is none, they point just past the last.
    """
    levels = _levels(batch, reach, len(batch))
    pieces = sorted((piece for level in levels for piece in level), key=lambda piece: piece.tokens[0])
    least = 1 if is_fixed else gpu_plan.room_for_sequences(len(batch))
    bounds = gpu_plan.boundaries(np.array([len(piece) for piece in pieces]), least)
    numbers: dict[Piece | None, int] = {piece: number for number, piece in enumerate(pieces)}
    parents = np.full(len(bounds) - 1, len(bounds) - 1)
    parents[: len(pieces)] = [numbers.get(piece.parent, len(parents)) for piece in pieces]
    chain = np.concatenate([part for piece in pieces for part in (piece.before, piece.tokens)])
    places = np.arange(len(batch)) + reach * np.repeat(np.arange(len(parents)), np.diff(bounds))
    earlier = chain[places + np.arange(reach)[:, None]] % (len(batch) + 1)
    return {"bounds": bounds.tolist(), "parents": parents, "earlier": earlier, "levels": len(levels)}


def _arranged(batch: Batch, reach: int, is_fixed: bool, rule: type[PackedRule]) -> dict[str, Any]:
    return rule.index(np.array(pieces_of(batch, reach, is_fixed)["bounds"]), is_fixed)


class ShiftedConv(torch.nn.Conv1d):
    """The convolution and its activation as a few multiply-adds. cuDNN would make a plan for each shape."""

    def forward(self, mixed: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        *weights, own = self.weight[:, 0].float().T.contiguous()
        padded, total = functional.pad(mixed, (0, 0, 0, 1)), mixed * own
        for index, weight in zip(earlier, weights, strict=True):
            total = torch.addcmul(total, padded.index_select(0, index), weight)
        return functional.silu(total.to(mixed.dtype))


def _by_levels(
    rule: type[PackedRule], plan: GpuPlan, reach: int, inputs: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Run the rule once for each level. Each call takes all the tokens, so that its shapes are those of the pass.

    A piece starts from its parent's last state in the call before, so each call makes one more level right.
    """
    pieces, states = plan.placed(pieces_of, reach, plan.is_fixed), None
    index = plan.placed(_arranged, reach, plan.is_fixed, rule)
    for _ in range(pieces["levels"] - 1):
        ends = rule.run(index, inputs, states, True)[1]
        states = functional.pad(ends, (0, 0, 0, 0, 0, 0, 0, 1)).index_select(0, pieces["parents"])
    return rule.run(index, inputs, states, False)[0]


class Use(NamedTuple):
    """All that decides which of the kernel's programs run."""

    keys: tuple[int, ...]
    """Heads, and their size."""
    values: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    trains: bool
    is_fixed: bool = False
    is_one_row: bool = False
    has_branches: bool = False


@cache
def kernel_fault(use: Use) -> str | None:
    """Return why flash-linear-attention cannot be used in this way, or None if it agrees with the plain rule."""
    trees = [Tree.plain([0] * length) for length in ((128,) if use.is_one_row else (1, 70, 57))]
    if use.has_branches:
        trees[1] = Tree.branching([0] * 65, [[0] * 2, [0] * 3])
    batch = Batch(trees)

    def run(rule: type[PackedRule], *inputs: torch.Tensor) -> torch.Tensor:
        plan, (*vectors, decay, rate) = GpuPlan(batch, True, use.device, is_fixed=use.is_fixed), inputs
        return _by_levels(rule, plan, 3, [*vectors, -0.1 * decay.float().sigmoid(), rate.sigmoid()])

    shapes = [(len(batch), *shape) for shape in (use.keys, use.keys, use.values, *[use.values[:1]] * 2)]
    kernel, plain = (partial(run, rule) for rule in (KernelRule, PackedRule))
    return kernels.fault_of(kernel, plain, shapes, use.dtype, use.device, use.trains)


def notice(fault: str) -> str:
    if fault.startswith(ModuleNotFoundError.__name__):
        fault += "; install decider-zoo[cuda]"
    return f"Qwen3.5 runs on plain torch, without flash-linear-attention: {fault}"


@cache
def _warn_once(fault: str) -> None:
    logging.getLogger("zoo").warning(notice(fault))


def _on_gpu(
    plan: GpuPlan, layer: Any, mixed: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor
) -> torch.Tensor:
    reach = layer.conv_kernel_size - 1
    pieces = plan.placed(pieces_of, reach, plan.is_fixed)
    _, key, value = vectors = _vectors(layer, layer.conv1d(mixed, pieces["earlier"]))
    inputs, rule = [*vectors, decay, rate], PackedRule
    if value.dtype in gpu_plan.DTYPES:
        trains = any(x.requires_grad for x in inputs)
        form = plan.is_fixed, len(pieces["parents"]) == 1, pieces["levels"] > 1
        if fault := kernel_fault(
            Use(key.shape[1:], value.shape[1:], value.dtype, plan.device, trains, *form)
        ):
            _warn_once(fault)
        else:
            rule = KernelRule
    return _by_levels(rule, plan, reach, inputs)


class PackedDeltaNet(Qwen3_5GatedDeltaNet):
    def forward(self, hidden_states: torch.Tensor, *, plan: Plan, **_others: Any) -> torch.Tensor:
        """Return the layer's output for packed states. Both are [1, tokens, width]."""
        states = hidden_states[0]
        if plan.recurrence is None and not isinstance(plan, GpuPlan):
            plan.recurrence = Lineage(plan, self.conv_kernel_size - 1)
        recurrence = partial(_on_gpu, plan) if isinstance(plan, GpuPlan) else plan.recurrence
        # A CPU takes a tensor's last few values through other code, which rounds otherwise. Wider floats hide that.
        wide = torch.float64 if states.is_cpu and not torch.compiler.is_exporting() else torch.float32
        steps, rate = self.in_proj_a(states), self.in_proj_b(states)
        decay = -self.A_log.float().exp() * functional.softplus(steps.to(wide) + self.dt_bias).float()
        output = recurrence(self, self.in_proj_qkv(states), decay, rate.to(wide).sigmoid().to(rate.dtype))
        normed = self.norm(output, self.in_proj_z(states).unflatten(1, (-1, self.head_v_dim)))
        return self.out_proj(normed.flatten(1))[None]
