"""Attention over a packed batch in one call a layer, as a GPU wants it.

Plain rows take variable-length attention, and trees take FlexAttention. Each is used only after it has agreed with
the plain plan on this device. Small passes, fp32 and position biases take SDPA under a mask.
"""

import copy
import logging
from collections.abc import Callable, Hashable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from zoo.plugins import kernels
from zoo.plugins.attention import Plan, repeated, sdpa
from zoo.plugins.batch import Batch, Ints, Tree, sees
from zoo.plugins.layout import batches

DEVICES = {"cuda"}
"""The kinds of device that take this plan."""
DTYPES = {torch.bfloat16, torch.float16}
"""The dtypes that the kernels are quick in."""
TILE = 128
"""FlexAttention skips or computes squares of this many tokens."""
SMALL_PASS = 512
"""Up to this many tokens, one whole mask costs little, and nothing has to compile."""
LONGEST_MASKED = 4096
"""A longer tree's whole mask would take too much memory, so without a kernel it runs in blocks."""
WIDEST_HEAD = 256
"""Flash attention's limit. Past it, FlexAttention's own tiles do not fit in a GPU's shared memory."""
WIDE_HEAD_OPTIONS = {
    **dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32),
    **{"num_stages": 1, "num_warps": 8},
}
VARLEN, FLEX = "variable-length attention", "FlexAttention"


def padded_size(count: int) -> int:
    """Return the next of a few sizes: whole tiles, and eight sizes to each doubling."""
    step = max(TILE, 2 ** count.bit_length() // 16)
    return count + -count % step


def boundaries(lengths: Ints, least: int) -> Ints:
    """Return where sequences start and end. Empty ones follow them, to make `least` times a power of four."""
    while least < len(lengths):
        least *= 4
    return np.pad(np.cumsum([0, *lengths]), (0, least - len(lengths)), mode="edge")


def room_for_sequences(tokens: int) -> int:
    """Return a number of sequences that most passes of this size stay within."""
    return max(1, tokens // 64)


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    value_size: int
    scaling: float | None


class GpuPlan(Plan):
    """A plan whose masks are built on the device, once for all the layers that have one window.

    With `is_fixed`, it is for a CUDA graph: all that it takes from the batch stays in place for `refill`.
    """

    def __init__(
        self,
        batch: Batch,
        causal: bool,
        device: torch.device,
        bias: Callable[[torch.Tensor], torch.Tensor] | None = None,
        is_fixed: bool = False,
    ) -> None:
        super().__init__(batch, causal, device, bias=bias)
        self.is_fixed = is_fixed
        self.masks: dict[Hashable, Any] = {}
        self._placed: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._only: tuple[torch.Tensor, torch.Tensor] | None = None

    def placed(self, build: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        """Return `build(batch, *arguments)` with its arrays on the device. It is built once."""
        if (key := (build, *arguments)) not in self._placed:
            self._placed[key] = {
                name: self._tensor(value.copy()) if isinstance(value, np.ndarray) else value
                for name, value in build(self.batch, *arguments).items()
            }
        return self._placed[key]

    def refill(self, batch: Batch) -> None:
        """Write another batch of the same size and form over this one."""
        self.batch = batch
        for (build, *arguments), tensors in self._placed.items():
            for name, value in build(batch, *arguments).items():
                if isinstance(value, np.ndarray):
                    tensors[name].copy_(self._tensor(value))

    def at(self, queries: Ints) -> Self:
        """The other tokens borrow a neighbour's query, so that the calls keep their shapes and their masks."""
        nearest = np.searchsorted(queries, self.queries).clip(max=len(queries) - 1)
        narrowed = copy.copy(self)
        narrowed._only = self._tensor(nearest), self._tensor(queries)
        return narrowed

    def prepare(self, dtype: torch.dtype) -> None:
        if self._longest > LONGEST_MASKED:
            super().prepare(dtype)
        else:
            self._whole_mask(None, dtype)

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        query, key, value = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        if self._only:
            query = query.index_select(0, self._only[0])
        kernel = self._kernel(query, key, value, scaling)
        with torch.autocast(self.device.type, enabled=False):
            output = kernel(self, query, key, value, scaling, window)
        return (output.index_select(0, self._only[1]) if self._only else output)[None]

    def _kernel(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float | None
    ) -> kernels.Kernel:
        """Return the quickest way that works. Its inputs and its output are [tokens, heads, size]."""
        tokens, heads = len(key), Heads(query.shape[1], key.shape[1], key.shape[2], value.shape[2], scaling)
        if tokens > SMALL_PASS and value.dtype in DTYPES and not self.bias and not self.is_fixed:
            trains = any(x.requires_grad for x in (query, key, value))
            suits = {VARLEN: self._is_plain and heads.size <= WIDEST_HEAD, FLEX: tokens % TILE == 0}
            for name, kernel in KERNELS.items():
                if suits[name] and works(name, heads, self.causal, value.dtype, self.device, trains):
                    return kernel
        return _by_masks if self._longest <= LONGEST_MASKED else _by_blocks

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.batch.bounds).max())

    @cached_property
    def _is_plain(self) -> bool:
        """Whether each tree is an ordinary sequence."""
        batch = self.batch
        counts_up = (np.diff(batch.positions) == 1) | (np.diff(batch.tree) != 0)
        is_one_branch = batch.branch.max() <= 1 if self.causal else batch.branch.min() == batch.branch.max()
        return bool(is_one_branch and batch.leaf.max() <= 0 and counts_up.all())

    def _whole_mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """Return the additive mask for the rows of `_rows`, [rows, heads or 1, length, length]."""
        if (window, dtype) not in self.masks:
            (tree, branch, leaf, positions), layout = self.placed(_marks).values(), self.placed(_rows)
            rows, columns = layout["tokens"][:, :, None], layout["tokens"][:, None, :]
            seen = (
                sees(tree, branch, leaf, positions, rows, columns, self.causal, window)
                & layout["is_real"][:, None]
            )
            mask = torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)[:, None]
            if self.bias:
                offsets = positions[columns].long() - positions[rows]
                mask = mask + self.bias(offsets.flatten(0, 1)).unflatten(1, offsets.shape[:2]).movedim(1, 0)
            self.masks[window, dtype] = mask.to(dtype).contiguous()
        return self.masks[window, dtype]

    def _block_mask(self, window: int | None) -> BlockMask:
        if window not in self.masks:
            (tree, branch, leaf, positions), causal = self.placed(_marks).values(), self.causal
            reach = torch.full_like(positions, window or 2**30)  # a number would be compiled in

            def mask_mod(_batch: Any, _head: Any, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
                return sees(tree, branch, leaf, positions, row, column, causal, reach[row])

            needed = needed_tiles(tree, branch, positions, causal, window)[None, None].int()
            counts, order = needed.sum(-1).int(), needed.argsort(dim=-1, descending=True, stable=True).int()
            self.masks[window] = BlockMask.from_kv_blocks(counts, order, BLOCK_SIZE=TILE, mask_mod=mask_mod)
        return self.masks[window]


def _marks(batch: Batch) -> dict[str, Any]:
    return {name: getattr(batch, name).astype(np.int32) for name in ("tree", "branch", "leaf", "positions")}


def _bounds(batch: Batch) -> dict[str, Any]:
    return {"bounds": boundaries(np.diff(batch.bounds), room_for_sequences(len(batch))).astype(np.int32)}


def _rows(batch: Batch) -> dict[str, Any]:
    """Deal whole trees into rows that are about as long as the longest. Padding repeats a row's last token."""
    if len(batch) <= SMALL_PASS:
        every = np.arange(len(batch))
        return {"tokens": every[None], "is_real": every[None] >= 0, "slots": None}
    length = padded_size(int(np.diff(batch.bounds).max()))
    rows = [
        np.concatenate([np.arange(*batch.bounds[tree : tree + 2]) for tree in trees])
        for trees in batches(batch.trees, length)
    ]
    tokens = np.stack([np.pad(row, (0, length - len(row)), mode="edge") for row in rows])
    is_real = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    return {"tokens": tokens, "is_real": is_real, "slots": np.unique(tokens, return_index=True)[1]}


def needed_tiles(
    tree: torch.Tensor, branch: torch.Tensor, positions: torch.Tensor, causal: bool, window: int | None
) -> torch.Tensor:
    """Return which tiles of keys each tile of queries may see, [tiles, tiles], from their ranges of values alone."""

    def within(values: torch.Tensor, reach: int) -> torch.Tensor:
        low, high = values.view(-1, TILE).aminmax(dim=1)
        return (low - high[:, None] < reach) & (low[:, None] - high < reach)

    has_trunk = (branch.view(-1, TILE) == 0).any(dim=1)
    needed = within(tree, 1) & (has_trunk | within(branch, 1))
    if window:
        needed &= within(positions, window)
    return needed.tril() if causal else needed


def _by_varlen(
    plan: GpuPlan,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float | None,
    window: int | None,
) -> Any:
    bounds, longest = plan.placed(_bounds)["bounds"], plan._longest
    # An encoder always states a window. With none, torch takes cuDNN, which plans anew for each `longest`.
    reach = window - 1 if window else -1 if plan.causal else longest
    key, value = (repeated(x, query.shape[1]) for x in (key, value))  # torch 2.11 has no `enable_gqa` here
    sides = reach, 0 if plan.causal else reach
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scaling, window_size=sides)


@cache
def _flex() -> kernels.Kernel:
    return kernels.compiled(flex_attention, fullgraph=True)


def _by_flex(
    plan: GpuPlan,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float | None,
    window: int | None,
) -> torch.Tensor:
    options = WIDE_HEAD_OPTIONS if key.shape[2] > WIDEST_HEAD else None
    output = _flex()(
        *(x[None].transpose(1, 2) for x in (query, key, value)),
        block_mask=plan._block_mask(window),
        scale=scaling,
        enable_gqa=True,
        kernel_options=options,
    )
    return output[0].transpose(0, 1)


def _by_masks(
    plan: GpuPlan,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float | None,
    window: int | None,
) -> torch.Tensor:
    tokens, _, slots = plan.placed(_rows).values()
    rows = (x if slots is None else x.index_select(0, tokens.flatten()) for x in (query, key, value))
    query, key, value = (x.unflatten(0, tokens.shape).transpose(1, 2) for x in rows)
    output = sdpa(query, key, value, plan._whole_mask(window, value.dtype), scaling).transpose(1, 2)
    return output[0] if slots is None else output.flatten(0, 1).index_select(0, slots)


def _by_blocks(
    plan: Plan,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float | None,
    window: int | None,
) -> torch.Tensor:
    query, key, value = (x[None].transpose(1, 2) for x in (query, key, value))
    return Plan.attend(plan, None, query, key, value, scaling, window)[0]


KERNELS: dict[str, kernels.Kernel] = {VARLEN: _by_varlen, FLEX: _by_flex}


@cache
def works(
    name: str, heads: Heads, causal: bool, dtype: torch.dtype, device: torch.device, trains: bool
) -> bool:
    """Return whether a kernel agrees with the plain plan, with and without a window. If not, say why."""
    trees = [Tree.plain([0] * length) for length in (1, 33, 290, 16, 300)]
    if name == FLEX:
        leaf = np.repeat([0, 1, 2, -1], [250, 20, 29, 1])
        trees[-1] = Tree(0 * leaf, np.r_[:270, 250:280], np.ones_like(leaf), leaf)
        trees[2] = Tree.branching([0] * 130, [[0] * 20, [0] * 140]) if causal else trees[2]
    batch = Batch(trees)

    def run(kernel: kernels.Kernel, query: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        plan = GpuPlan(batch, causal, device)
        if heads.scaling:  # keep the scores as flat as the usual scaling does
            query = query * (heads.size**-0.5 / heads.scaling)
        return torch.stack([kernel(plan, query, *others, heads.scaling, window) for window in (None, 5)])

    sizes = (heads.queries, heads.size), (heads.keys, heads.size), (heads.keys, heads.value_size)
    shapes = [(len(batch), *size) for size in sizes]
    fault = kernels.fault_of(
        partial(run, KERNELS[name]), partial(run, _by_blocks), shapes, dtype, device, trains
    )
    if fault:
        logging.getLogger("zoo").warning(f"Going on without {name} for heads of {heads.size}: {fault}")
    return not fault
