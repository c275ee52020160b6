"""Which states a pass of prompts needs, and where each goes. Every runtime reads prompts in this way."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.plugins.batch import Ints, Tree
from zoo.plugins.layout import Prompt, Span

ABSENT = -1e9
"""The logit of an option that a question does not have."""
RECENT_TREES = 4096


@dataclass
class Wanted:
    """A tree, and the spans that are read in it."""

    tree: Tree
    is_recurring: bool
    spans: dict[tuple[int, int], int]
    """The row of each, in the table of all spans."""

    @property
    def key(self) -> bytes:
        tree = self.tree
        parts = [array.tobytes() for array in (tree.ids, tree.positions, tree.branch, tree.leaf)]
        parts += [features.as_array().tobytes() for _, features in tree.images]
        parts += [tree.words.tokens.tobytes(), tree.words.vectors.tobytes()] if tree.words else []
        return b"".join([repr([len(tree), *self.spans]).encode(), *parts])


class Reading:
    """The distinct trees and spans of some prompts, and how queries and options are made of those spans."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        wanted: dict[int, Wanted] = {}
        lengths: list[int] = []

        def row_of(prompt: Prompt, span: Span) -> int:
            tree = prompt.trees[span.tree]
            if id(tree) not in wanted:
                wanted[id(tree)] = Wanted(tree, span.tree >= len(prompt.trees) - prompt.recurring, {})
            row = wanted[id(tree)].spans.setdefault(span[:2], len(lengths))
            if row == len(lengths):
                lengths.append(span.stop - span.start)
            return row

        reads = [(prompt, read) for prompt in prompts for read in prompt.reads]
        pieces = [(n, row_of(prompt, span)) for n, (prompt, read) in enumerate(reads) for span in read.query]
        self.reads = [read for _, read in reads]
        self.query_owners, self.query_rows = np.array(pieces).T
        """[pieces] each: for every span of a query, its read and its row."""
        self.options = np.array([row_of(p, span) for p, read in reads for span in read.options], np.int64)
        """[options]: the row of each."""
        self.sizes = np.array(lengths, np.float32)
        """[spans]: the tokens in each row."""
        self.query_sizes = np.bincount(self.query_owners, self.sizes[self.query_rows]).astype(np.float32)
        self.wanted = list(wanted.values())


def shifted_rows(prompts: Sequence[Prompt]) -> list[tuple[Tree, Ints]]:
    """The trees with matched words, each with where its `pooling`'s rows stand among all queries and then options."""
    counts = np.array([(len(p.reads), sum(len(read.options) for read in p.reads)) for p in prompts])
    stops = counts.cumsum(axis=0) + np.array([0, counts[:, 0].sum()])
    return [
        (
            prompt.trees[0],
            np.concatenate([np.arange(*bounds) for bounds in zip(stop - count, stop, strict=True)]),
        )
        for prompt, count, stop in zip(prompts, counts, stops, strict=True)
        if prompt.trees[0].words
    ]


class Places:
    """Where each logit stands in the table [reads, most options]."""

    def __init__(self, reads: Sequence[Any]) -> None:
        counts = np.array([read.count for read in reads])
        classes = [read.classes for read in reads if read.classes is not None]
        is_stored = np.array([read.classes is not None for read in reads])[:, None]
        present = np.arange(counts.max()) < counts[:, None]
        self.shape = present.shape
        self.scored, self.stored = (present & ~is_stored).nonzero(), (present & is_stored).nonzero()
        """The reads and the columns of the options that are read, and of those that have class vectors."""
        self.classes: Ints = np.concatenate(classes) if classes else self.stored[0]


def span_bounds(items: Sequence[Wanted], bounds: Ints) -> Ints:
    """The start and stop [spans, 2] of each wanted span, in a batch of these trees with these `bounds`."""
    pairs = zip(items, bounds.tolist(), strict=False)
    return np.array([(first + start, first + stop) for item, first in pairs for start, stop in item.spans])


class RecentStates:
    """The states of the recurring trees, such as options, that were used last."""

    keeps_all = False

    def __init__(self) -> None:
        self._states: OrderedDict[bytes, Any] = OrderedDict()

    def get(self, key: bytes) -> Any:
        if key in self._states:
            self._states.move_to_end(key)
        return self._states.get(key)

    def update(self, states: Mapping[bytes, Any]) -> None:
        self._states.update(states)
        while len(self._states) > RECENT_TREES:
            self._states.popitem(last=False)
