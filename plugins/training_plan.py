"""Attention for training on a CPU, by batched products. Their backward is far quicker than the fused kernel's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from zoo.plugins.attention import CPU, Block, Plan, Sizes
from zoo.plugins.batch import Ints

LONGEST = 1024


def longest_for(width: int) -> int:
    """The longest tree of a batch that attends by products, on a torso of this width.

    Its attention weights are kept for the backward pass, and must stay small beside its other activations.
    """
    return min(LONGEST, max(CPU.short, 2 * width))


class Order(NamedTuple):
    """An order of a tensor's vectors, [tokens * heads], in which each head of each padded tree is one matrix."""

    sizes: list[int]
    """How many vectors each block or span has."""
    there: torch.Tensor
    back: torch.Tensor
    padding: torch.Tensor
    """The places in this order that only repeat a vector."""

    @classmethod
    def of(cls, tokens: list[Ints], heads: int) -> "Order":
        """Each array of `tokens` is [trees, tokens], padded with repeats."""
        parts = [part[:, None] * heads + np.arange(heads)[:, None] for part in tokens]
        there = np.concatenate(parts, axis=None)
        back = np.unique(there, return_index=True)[1]
        indices = there, back, np.delete(np.arange(len(there)), back)
        return cls([part.size for part in parts], *map(torch.from_numpy, indices))


class TrainingPlan(Plan):
    """A plan in which every block has a mask, and one node of autograd runs all the blocks."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.sizes = Sizes(short=256, step=16, block=96, has_maskless_runs=False)
        self._orders: dict[tuple[int, int], tuple[Order, Order]] = {}

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        spans, heads = self.spans(window, value.dtype), (query.shape[1], key.shape[1])
        if heads not in self._orders:
            self._orders[heads] = self._order(spans, *heads)
        vectors = (x.transpose(1, 2).flatten(0, 2) for x in (query, key, value))
        masks = (block.mask for span in spans for block in span)
        scale = scaling or query.shape[-1] ** -0.5
        output = _Products.apply(spans, self._orders[heads], heads[1], scale, *vectors, *masks)
        return output.unflatten(0, (1, -1, heads[0]))

    def _order(self, spans: list[list[Block]], heads: int, key_heads: int) -> tuple[Order, Order]:
        queries = []
        for run, blocks in zip(self._spans, spans, strict=True):
            ends = np.cumsum([block.queries for block in blocks[:-1]], dtype=int)
            queries += np.split(np.searchsorted(self.queries, run.queries), ends, axis=1)
        return Order.of(queries, heads), Order.of([run.keys for run in self._spans], key_heads)


def _blocks(
    layout: tuple[list[list[Block]], tuple[Order, Order], int], of_queries: list[Any], of_keys: list[Any]
) -> Iterator[tuple[Block, list[torch.Tensor], list[torch.Tensor]]]:
    """Yield each block with its part of each tensor, [trees * key heads, vectors, size]. Keys are its span's."""
    spans, orders, heads = layout
    by_block = zip(*(x.split(orders[0].sizes) for x in of_queries), strict=True)
    for span, *keys in zip(spans, *(x.split(orders[1].sizes) for x in of_keys), strict=True):
        shape = span[0].trees * heads, -1
        keys = [x.unflatten(0, shape) for x in keys]
        for block in span:
            yield block, [x.unflatten(0, shape) for x in next(by_block)], keys


class _Products(torch.autograd.Function):
    """Attention over vectors, [tokens * heads, size]. Heads that share their keys share a product."""

    @staticmethod
    def forward(
        ctx: Any, spans: Any, orders: Any, heads: int, scale: float, *inputs: torch.Tensor
    ) -> torch.Tensor:
        ctx.layout, ctx.scale, ctx.keys = (spans, orders, heads), scale, len(inputs[1])
        query = inputs[0].index_select(0, orders[0].there)
        key, value = (x.index_select(0, orders[1].there) for x in inputs[1:3])
        output, weights = value.new_empty(len(query), value.shape[1]), []
        for block, (queries, outputs), (keys, values) in _blocks(ctx.layout, [query, output], [key, value]):
            assert block.mask is not None
            scores = torch.bmm(queries, keys[:, block.keys].mT)
            by_head = scores.view(block.trees, -1, *block.mask.shape[2:])
            torch.add(block.mask, by_head, alpha=scale, out=by_head)
            weights.append(scores.softmax(-1))
            torch.bmm(weights[-1], values[:, block.keys], out=outputs)
        ctx.save_for_backward(query, key, value, *weights)
        return output.index_select(0, orders[0].back)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (query, key, value, *weights), orders = ctx.saved_tensors, ctx.layout[1]
        pull = gradient.index_select(0, orders[0].there).index_fill_(0, orders[0].padding, 0)
        on_query, on_key, on_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        parts, on_masks = _blocks(ctx.layout, [query, pull, on_query], [key, value, on_key, on_value]), []
        for (block, (queries, pulls, on_queries), (keys, values, on_keys, on_values)), own in zip(
            parts, weights, strict=True
        ):
            on_weights = torch.bmm(pulls, values[:, block.keys].mT)
            on_scores = torch._softmax_backward_data(on_weights, own, -1, own.dtype)
            torch.bmm(on_scores, keys[:, block.keys], out=on_queries)
            on_keys[:, block.keys] += torch.bmm(on_scores.mT, queries)
            on_values[:, block.keys] += torch.bmm(own.mT, pulls)
            has_bias = block.mask is not None and block.mask.requires_grad
            on_masks.append(on_scores.view(block.mask.shape) if has_bias else None)  # type: ignore[union-attr]
        real = orders[1].there[orders[1].back]  # a tree with no query has no span, and no gradient
        on_key, on_value = (x.index_select(0, orders[1].back) for x in (on_key, on_value))
        if len(real) < ctx.keys:
            on_key, on_value = (
                x.new_zeros(ctx.keys, x.shape[1]).index_copy_(0, real, x) for x in (on_key, on_value)
            )
        on_query = on_query.index_select(0, orders[0].back)
        return None, None, None, None, on_query.mul_(ctx.scale), on_key.mul_(ctx.scale), on_value, *on_masks
