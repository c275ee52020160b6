"""Attention over a packed batch, as a transformers attention implementation.

Linear layers see one long sequence with no padding. Attention runs block by block, so rows never meet,
and its time and memory follow what is visible, not the square of the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from zoo.plugins.batch import Batch, Ints

NAME = "zoo_tree"
BLOCK_TOKENS = {"cpu": 192, "gpu": 512}
UNSUPPORTED = ("softcap", "s_aux")


@dataclass(frozen=True)
class Block:
    """Consecutive queries, the keys that they need, and their mask (None: plain causal or full)."""

    queries: int
    keys: slice | torch.Tensor
    mask: torch.Tensor | None


class Plan:
    """A batch cut into spans of whole trees, and each span's queries into blocks.

    `queries` are the sorted indices that attend; by default, all. `bias` maps each key's position, less its
    query's, to what each head adds to that score. Pass a plan to a model as `plan=`.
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
        self.size = BLOCK_TOKENS["cpu" if device.type == "cpu" else "gpu"]
        self.edges = [0]
        for start, stop in pairwise(batch.bounds.tolist()):
            if stop - self.edges[-1] > self.size and start > self.edges[-1]:
                self.edges.append(start)
        self.edges.append(len(batch))
        self.span_sizes = np.diff(self.edges).tolist()
        self.blocks: dict[int | None, list[list[Block]]] = {}
        self.recurrence: Any = None
        """Recurrent layers keep here what they work out from the batch."""

    def spans(self, window: int | None, dtype: torch.dtype) -> list[list[Block]]:
        """Each span's blocks, built once for all the layers that have this window."""
        if window not in self.blocks:
            self.blocks[window] = [self._span(*edge, window, dtype) for edge in pairwise(self.edges)]
        return self.blocks[window]

    def _span(self, start: int, stop: int, window: int | None, dtype: torch.dtype) -> list[Block]:
        batch, keys = self.batch, np.arange(start, stop)
        queries = self.queries[slice(*np.searchsorted(self.queries, [start, stop]))]
        blocks = []
        if len(queries) == len(keys) and not self.bias:
            # The opening run of an ordinary sequence needs no mask, however long it is.
            ordinary = (batch.tree[keys] == batch.tree[start]) & (batch.leaf[keys] <= 0)
            ordinary &= batch.branch[keys] <= 1
            run = len(keys) if ordinary.all() else int(ordinary.argmin())
            run = min(run, window or run)
            if run == len(keys) or (self.causal and run > self.size):
                blocks.append(Block(run, slice(run), None))
                queries = queries[run:]
        for first in range(0, len(queries), self.size):
            own = queries[first : first + self.size]
            seen = batch.visible(own, keys, self.causal, window)
            needed = np.flatnonzero(seen.any(axis=0))
            index: slice | torch.Tensor = slice(needed[0], needed[-1] + 1)
            if needed[-1] - needed[0] >= len(needed):
                index = torch.from_numpy(needed).to(self.device)
            blocks.append(Block(len(own), index, self.mask(own, keys[needed], seen[:, needed], dtype)))
        return blocks

    def mask(self, queries: Ints, keys: Ints, seen: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        mask = torch.from_numpy(np.where(seen, np.float32(0), np.float32("-inf"))).to(self.device)[None]
        if self.bias:
            offsets = self.batch.positions[keys] - self.batch.positions[queries, None]
            mask = mask + self.bias(torch.from_numpy(offsets).to(self.device))
        return mask.to(dtype).contiguous()[None]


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
    unsupported = UNSUPPORTED if plan.bias else (*UNSUPPORTED, "position_bias")
    if any(extra.get(name) is not None for name in unsupported) or (sliding_window and not plan.causal):
        raise NotImplementedError("this kind of attention cannot be packed")
    spans = plan.spans(sliding_window, query.dtype)
    # `split` has one backward for all its pieces; slicing would allocate a whole gradient for each.
    queries = iter(query.split([block.queries for span in spans for block in span], dim=2))
    keys, values = key.split(plan.span_sizes, dim=2), value.split(plan.span_sizes, dim=2)
    outputs = [
        sdpa_attention_forward(
            module,
            next(queries),
            span_keys[:, :, block.keys],
            span_values[:, :, block.keys],
            block.mask,
            scaling=scaling,
            is_causal=plan.causal,
        )[0]
        for span, span_keys, span_values in zip(spans, keys, values, strict=True)
        for block in span
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, tree_attention)
