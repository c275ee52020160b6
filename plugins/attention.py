"""Attention over a packed batch, as a transformers attention implementation.

Linear layers see one long sequence with no padding. Attention never mixes trees: short trees are padded and run
side by side, and a long tree runs in blocks of queries. Each shape follows from one tree alone, so a tree's
result is rounded in the same way whatever else is in the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface

from zoo.plugins.batch import Batch, Ints
from zoo.plugins.tensors import to_device

NAME = "zoo_tree"
UNSUPPORTED = ("softcap", "s_aux")
ALL_KEYS = slice(None)


@dataclass(frozen=True)
class Sizes:
    """The sizes, in tokens, that suit one kind of device."""

    short: int
    """A tree of up to this many tokens is padded."""
    step: int
    """It is padded to a multiple of this."""
    block: int
    """A longer tree's queries run this many at a time."""
    has_maskless_runs: bool = True
    """Whether the opening run of an ordinary sequence is one block, however long, since it needs no mask."""


CPU, GPU = Sizes(short=256, step=16, block=192), Sizes(short=512, step=64, block=512)


@dataclass(frozen=True)
class Block:
    """One attention call: consecutive queries of a span, and the keys of the span that they need."""

    queries: int
    keys: slice | torch.Tensor
    mask: torch.Tensor | None
    """Additive, [trees, heads or 1, queries, keys]. None means plain causal or full attention."""
    trees: int = 1
    """How many trees of one padded size share the queries and the keys, in equal parts."""


@dataclass(frozen=True)
class TreeRun:
    """One long tree, or all the short trees of one padded size, as indices into the batch."""

    queries: Ints
    """[trees, queries]. Padding repeats a tree's last query."""
    keys: Ints
    """[trees, keys]. Padding repeats a tree's last key."""
    lengths: Ints
    """[trees]: how many keys are real."""


@dataclass(frozen=True)
class Padding:
    """The indices that arrange packed tokens span by span, and that take the real outputs back."""

    queries: torch.Tensor
    keys: torch.Tensor
    outputs: torch.Tensor


class Plan:
    """A plan says which tokens of a batch attend to which, as spans and blocks. Models take it as `plan=`.

    `queries` are the sorted indices that attend; by default, all. `bias` maps each key's position less its
    query's, [queries, keys], to what each head adds to that score, [heads, queries, keys].
    """

    def __init__(
        self,
        batch: Batch,
        causal: bool,
        device: torch.device,
        queries: Ints | None = None,
        bias: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        self.batch, self.causal, self.device, self.bias = batch, causal, device, bias
        self.queries = np.arange(len(batch)) if queries is None else queries
        self.sizes = CPU if device.type == "cpu" else GPU
        self.blocks: dict[int | None, list[list[Block]]] = {}
        self.span_sizes: list[int] = []
        self.padding: Padding | None = None
        self._spans: list[TreeRun] = []
        self.recurrence: Any = None
        """Recurrent layers keep here what they work out from the batch."""

    def at(self, queries: Ints) -> "Plan":
        """Return the plan for layers whose only queries are these sorted tokens."""
        return type(self)(self.batch, self.causal, self.device, queries, self.bias)

    def prepare(self, dtype: torch.dtype) -> None:
        """Build the masks for layers with no window now, and not in the first of those layers."""
        self.spans(None, dtype)

    def attend(
        self,
        module: torch.nn.Module | None,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Run a layer's attention. Its inputs are [1, heads, tokens, size]; its output is [1, tokens, heads, size]."""
        spans = self.spans(window, value.dtype)
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        if padding := self.padding:
            query = query.index_select(0, padding.queries)
            key, value = key.index_select(0, padding.keys), value.index_select(0, padding.keys)
        queries = iter(_split(query, [block.queries for span in spans for block in span]))
        outputs = [
            _attend(next(queries), keys, values, block, scaling, self.causal)
            for span, keys, values in zip(
                spans, _split(key, self.span_sizes), _split(value, self.span_sizes), strict=True
            )
            for block in span
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return (output.index_select(0, padding.outputs) if padding else output)[None]

    def spans(self, window: int | None, dtype: torch.dtype) -> list[list[Block]]:
        """Return each span's blocks, which are built once for all the layers that have this window."""
        if not self._spans:
            self._arrange()
        if window not in self.blocks:
            self.blocks[window] = [
                (self._short if span.lengths[0] <= self.sizes.short else self._long)(span, window, dtype)
                for span in self._spans
            ]
        return self.blocks[window]

    def _arrange(self) -> None:
        """Sort the trees into spans. Trees that have no query are left out."""
        bounds, step = self.batch.bounds, self.sizes.step
        firsts = np.searchsorted(self.queries, bounds)
        lengths, counts = np.diff(bounds), np.diff(firsts)
        members: dict[tuple[int, int, int], list[int]] = {}
        for tree, (count, length) in enumerate(zip(counts.tolist(), lengths.tolist(), strict=True)):
            if count and length <= self.sizes.short:
                members.setdefault((count + -count % step, length + -length % step, -1), []).append(tree)
            elif count:
                members[count, length, tree] = [tree]
        slots = []
        for (count, length, _), trees in members.items():
            slots.append(firsts[trees, None] + np.minimum(np.arange(count), counts[trees, None] - 1))
            keys = bounds[trees, None] + np.minimum(np.arange(length), lengths[trees, None] - 1)
            self._spans.append(TreeRun(self.queries[slots[-1]], keys, lengths[trees]))
        self.span_sizes = [span.keys.size for span in self._spans]
        queries = np.concatenate(slots, axis=None)
        keys = np.concatenate([span.keys for span in self._spans], axis=None)
        if not (np.array_equal(keys, np.arange(bounds[-1])) and len(queries) == len(self.queries)):
            outputs = np.unique(queries, return_index=True)[1]
            self.padding = Padding(*map(self._tensor, (queries, keys, outputs)))

    def _short(self, span: TreeRun, window: int | None, dtype: torch.dtype) -> list[Block]:
        seen = self.batch.visible(span.queries, span.keys, self.causal, window)
        seen &= np.arange(span.keys.shape[1]) < span.lengths[:, None, None]
        mask = self.mask(span.queries, span.keys, seen, dtype)
        return [Block(span.queries.size, ALL_KEYS, mask, len(span.lengths))]

    def _long(self, span: TreeRun, window: int | None, dtype: torch.dtype) -> list[Block]:
        batch, size, (queries,), (keys,) = self.batch, self.sizes.block, span.queries, span.keys
        blocks = []
        if len(queries) == len(keys) and not self.bias and self.sizes.has_maskless_runs:
            ordinary = (batch.leaf[keys] <= 0) & (batch.branch[keys] <= 1)
            run = len(keys) if ordinary.all() else int(ordinary.argmin())
            run = min(run, window or run)
            if run == len(keys) or (self.causal and run > size):
                blocks.append(Block(run, slice(run), None))
                queries = queries[run:]
        for first in range(0, len(queries), size):
            part = queries[first : first + size]
            seen = batch.visible(part, keys, self.causal, window)
            needed = np.flatnonzero(seen.any(axis=0))
            is_range = needed[-1] - needed[0] < len(needed)
            index = slice(needed[0], needed[-1] + 1) if is_range else self._tensor(needed)
            blocks.append(Block(len(part), index, self.mask(part, keys[needed], seen[:, needed], dtype)))
        return blocks

    def mask(self, queries: Ints, keys: Ints, seen: NDArray[np.bool_], dtype: torch.dtype) -> torch.Tensor:
        """Return the additive mask, [trees, heads or 1, queries, keys]. The arguments may lack the trees' axis."""
        shape = -1, *seen.shape[-2:]
        mask = self._tensor(np.where(seen, np.float32(0), np.float32("-inf"))).reshape(shape)[:, None]
        if self.bias:
            offsets = self.batch.positions[keys[..., None, :]] - self.batch.positions[queries[..., None]]
            mask = mask + self.bias(self._tensor(offsets).flatten(0, -2)).unflatten(1, shape[:2]).movedim(
                1, 0
            )
        return mask.to(dtype).contiguous()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_device(torch.from_numpy(array), self.device)


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    plan: Plan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **extra: Any,
) -> tuple[torch.Tensor, None]:
    """Attend as the plan says. The inputs are [1, heads, tokens, size]; the output is [1, tokens, heads, size]."""
    unsupported = UNSUPPORTED if plan.bias else (*UNSUPPORTED, "position_bias")
    if any(extra.get(name) is not None for name in unsupported):
        raise NotImplementedError("this kind of attention cannot be packed")
    if query.dtype != value.dtype:  # under autocast, rotary positions widen queries and keys
        query, key = query.to(value.dtype), key.to(value.dtype)
    return plan.attend(module, query, key, value, scaling, sliding_window), None


def _split(values: torch.Tensor, sizes: list[int]) -> tuple[torch.Tensor, ...]:
    """Split the first axis. That has one backward for all pieces; each slice would allocate a whole gradient."""
    return (values,) if len(sizes) == 1 else values.split_with_sizes(sizes)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    block: Block,
    scaling: float | None,
    causal: bool,
) -> torch.Tensor:
    """Run one block with the quickest kernel for it. The inputs and the output are [tokens, heads, size]."""
    dtype, mask = value.dtype, block.mask
    if block.keys is not ALL_KEYS:
        key, value = key[block.keys], value[block.keys]
    query, key, value = (x.view(block.trees, -1, *x.shape[1:]).transpose(1, 2) for x in (query, key, value))
    if mask is None or not query.is_cpu or key.shape[2] > CPU.short:
        output = sdpa(query, key, value, mask, scaling, causal and mask is None)
    else:  # on so few keys, the CPU's fused kernel is quicker in fp32 than in bf16
        query, key, value, mask = [x.float() if x.itemsize < 4 else x for x in (query, key, value, mask)]
        output = sdpa(query, key, value, mask, scaling)
    return output.to(dtype).transpose(1, 2).flatten(0, 1)


def repeated(values: torch.Tensor, heads: int) -> torch.Tensor:
    """Return keys or values with a copy for each of `heads`, on the second axis.

    A view would not do: before torch 2.14, CUDA's kernel for masks reads one of stride 0 wrongly at some lengths.
    """
    return values if values.shape[1] == heads else values.repeat_interleave(heads // values.shape[1], dim=1)


def sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float | None,
    is_causal: bool = False,
) -> torch.Tensor:
    """Run torch's fused attention. The inputs and the output are [rows, heads, tokens, size]."""
    if not query.is_cpu:  # a GPU's kernel for masks and for fp32 cannot share keys between heads
        key, value = (repeated(x, query.shape[1]) for x in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scaling, enable_gqa=query.is_cpu
    )


AttentionInterface.register(NAME, tree_attention)
