"""What a torso is asked to encode: trees of tokens, laid end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from zoo.plugins.vision import Features

Ints = NDArray[np.int64]

SEES_ALL_LEAVES = -1


@lru_cache(512)
def _plain_arrays(count: int) -> Ints:
    """The positions, branch and leaf [3, count] of a sequence. Making them anew would let other threads cut in."""
    return np.stack([np.arange(count), np.ones(count, np.int64), np.zeros(count, np.int64)])


@dataclass(frozen=True)
class Words:
    """The words of a tree that are matched with its images, as a tower's text side sees them."""

    vectors: NDArray[np.float32]
    """[words, 2, the tower's width]: of each word alone, and with the word before it."""
    earlier: NDArray[np.float32]
    """[words, words]: 1 where a column's word comes before a row's in one text, and else 0."""
    pooling: NDArray[np.float32]
    """[2, rows, words]: each word's weight in a query, and in an option. The rows are the prompt's queries, and
    then the options that it reads."""
    tokens: Ints
    owners: Ints
    """[tokens]: the word that each of `tokens` is part of."""


@dataclass(frozen=True)
class Tree:
    """A tree holds the tokens of one state and its questions. Each array is [tokens].

    `branch` is 0 on the trunk, which every question shares, and n in the n-th question. `leaf` is k in an
    option that is hidden from its siblings, else 0, or `SEES_ALL_LEAVES`. A torso that does not pack only
    ever gets trees whose leaves are all 0, and an encoder only trees of one branch.
    """

    ids: Ints
    positions: Ints
    branch: Ints
    leaf: Ints
    images: Sequence[tuple[int, Features]] = ()
    """Each image's first token, and its features. Its ids are placeholders."""
    words: Words | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def plain(cls, ids: Sequence[int]) -> "Tree":
        """Return the tree of an ordinary sequence."""
        return cls(np.array(ids), *_plain_arrays(len(ids)).copy())

    @classmethod
    def branching(cls, trunk: Sequence[int], branches: Sequence[Sequence[int]]) -> "Tree":
        """Return the tree in which each branch goes on from the end of the trunk."""
        sizes = [len(trunk), *map(len, branches)]
        return cls(
            ids=np.array([*trunk, *(token for branch in branches for token in branch)], np.int64),
            positions=np.concatenate(
                [np.arange(len(trunk)), *(len(trunk) + np.arange(n) for n in sizes[1:])]
            ),
            branch=np.repeat(np.arange(len(sizes)), sizes),
            leaf=np.zeros(sum(sizes), np.int64),
        )


class Batch:
    """A batch holds trees that must not affect each other. An index into it counts through all its trees."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees
        sizes = [len(tree) for tree in trees]
        self.bounds: Ints = np.cumsum([0, *sizes])
        self.tree: Ints = np.repeat(np.arange(len(trees)), sizes)
        self.ids: Ints = np.concatenate([tree.ids for tree in trees])
        self.positions: Ints = np.concatenate([tree.positions for tree in trees])
        self.branch: Ints = np.concatenate([tree.branch for tree in trees])
        self.leaf: Ints = np.concatenate([tree.leaf for tree in trees])
        self.images = [
            (int(offset) + start, features)
            for tree, offset in zip(trees, self.bounds, strict=False)
            for start, features in tree.images
        ]
        """A torso gets these with their values already projected to token embeddings."""
        self.added: list[tuple[Ints, Any]] = []
        """Tokens, each with a tensor [tokens, width] to add to their embeddings. Only images bring any."""

    def project(self, image_encoder: Any) -> Self:
        """Turn each image's features into token embeddings, and mark the words that a tower's text side matches."""
        if self.images:
            pairs = zip(self.images, image_encoder.embed([image for _, image in self.images]), strict=True)
            self.images = [(start, replace(image, values=values)) for (start, image), values in pairs]
            placed = zip(self.trees, self.bounds, strict=False)
            self.added = [
                (at + tree.words.tokens, image_encoder.match(tree)[0][tree.words.owners])
                for tree, at in placed
                if tree.words
            ]
        return self

    @property
    def image_tokens(self) -> Ints:
        return np.concatenate([start + np.arange(len(image.values)) for start, image in self.images])

    def __len__(self) -> int:
        return len(self.ids)

    def parts(self) -> Iterator[tuple[Ints, list[Ints]]]:
        """Yield, for each tree, the indices of its trunk and of each of its branches."""
        for start, stop in pairwise(self.bounds):
            branch = self.branch[start:stop]
            runs = np.split(np.arange(start, stop), np.flatnonzero(np.diff(branch, prepend=0)))
            yield runs[0], runs[1:]

    def visible(self, queries: Ints, keys: Ints, causal: bool, window: int | None) -> NDArray[np.bool_]:
        """Return which of `keys`, [..., K], each of `queries`, [..., Q], attends to, as [..., Q, K].

        A token sees those whose positions differ from its own by less than `window`.
        """
        rows, columns = queries[..., :, None], keys[..., None, :]
        branch = self.branch if (self.branch != 1).any() else None
        leaf = self.leaf if self.leaf[keys].max() > 0 else None
        return sees(self.tree, branch, leaf, self.positions, rows, columns, causal, window or None)


def sees(
    tree: Any, branch: Any, leaf: Any, positions: Any, rows: Any, columns: Any, causal: bool, window: Any
) -> Any:
    """Return whether the tokens `rows` attend to the tokens `columns`, in numpy or in torch.

    The first four arguments are a batch's arrays. `branch`, `leaf` and `window` may be None, to hide nothing.
    """
    seen = tree[rows] == tree[columns]
    if branch is not None:
        seen = seen & ((branch[columns] == 0) | (branch[rows] == branch[columns]))
    if leaf is not None:
        seen = seen & ((leaf[columns] <= 0) | (leaf[rows] == leaf[columns]) | (leaf[rows] == SEES_ALL_LEAVES))
    if causal:
        seen = seen & (columns <= rows)
    if window is not None:
        seen = seen & (positions[columns] > positions[rows] - window)
    if window is not None and not causal:
        seen = seen & (positions[columns] < positions[rows] + window)
    return seen
