"""An exported model's ONNX graph, and the base class of the runtimes that run one. No torch is imported.

The graph takes trees laid end to end, as a torso does. Its inputs:

    ids, positions  [tokens]
    queries         [blocks, trees, queries]  Attention runs block by block. These tokens attend, padded by repeating,
    keys            [trees, keys]             to these: all the blocks' keys, one block after another,
    blocks          [blocks + 1]              which start at these columns,
    mask            [trees, queries, keys]    wherever this is true.
    offsets         [trees, queries, keys]    Each key's position less its query's, if the torso has a position bias.
    places          [tokens]                  Where each token stands in the flattened `queries`.
    rows, row_mask  [trees, length]           For a torso that cannot pack: these and `places` replace the five above.
    trunks          [trees, length]           For a recurrent torso: the tokens of each trunk, padded with -1,
    branches        [branches, length]        those of each branch,
    branch_trees    [branches]                the tree of each branch,
    part_places     [tokens]                  where each token stands in the flattened `trunks` and `branches`,
    earlier         [tokens]                  and the token that it follows, or -1.
    kept            [tokens]                  For a model with a graft: 0 at an image's tokens, and else 1,
    added           [tokens, width]           and what the projector adds to each token's embedding.
    pooling         [spans, tokens]           The weight of each token in the mean of each span.
    known           [known, width]            More spans' means, from earlier calls.
    reads           [reads, spans + known]    The weight of each span in each question's query.
    options, owners [options]                 The span of each option that is read, and its question.
    shifts          [reads + options, width]  For a model with a graft: what its images add to what the head reads.

Layers with a sliding window of N tokens have their own `keys_N`, `blocks_N` and `mask_N`. The outputs are `means`
[spans, width], `option_logits` [options] and, if the head has class vectors, `class_logits` [reads, classes].
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationError

from zoo.plugins.batch import Batch, Ints
from zoo.plugins.errors import InputError
from zoo.plugins.hooks import Device
from zoo.plugins.layout import Prompt, biases, by_budget
from zoo.plugins.questions import Floats
from zoo.plugins.reading import ABSENT, Places, Reading, RecentStates, Wanted, shifted_rows, span_bounds
from zoo.plugins.runtime import Runnable, Runtime
from zoo.plugins.specs import Frozen

MODEL, DESCRIPTION = "model.onnx", "graph.json"
VISION = "vision"
"""The folder of a graft's graphs."""
SHORT, BLOCK = 256, 128
"""A tree of more than `SHORT` tokens runs alone, about `BLOCK` queries at a time."""
Arrays = dict[str, Any]
_ONE = np.zeros(1, np.int64)


class Graph(Frozen):
    """What `graph.json` says of the graph beside it: all that is needed to feed it."""

    format: Literal[1] = 1
    """The version of the inputs and outputs."""
    width: int
    causal: bool
    positions: int
    """How many positions the torso has."""
    windows: list[int | None]
    """The sliding windows of its attention layers, with None for full attention. Empty if it cannot pack."""
    has_bias: bool = False
    is_recurrent: bool = False
    most_options: int | None = None
    longest_whole: int = Field(default=SHORT, exclude=True)
    """A tree of up to this many tokens is one block. A runtime may choose this."""
    embedding_width: int | None = None
    """If it has a graft: the width of `added` and `shifts`."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / DESCRIPTION).read_bytes())
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"{folder / DESCRIPTION}: {key!r} is not as this version writes it; upgrade"
            ) from None

    def write(self, folder: Path) -> None:
        (folder / DESCRIPTION).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def torso_inputs(self, batch: Batch) -> Arrays:
        """The inputs from `ids` to `added`, for trees of one `padded_size`."""
        size = padded_size(len(batch.trees[0]))
        slots = batch.bounds[:-1, None] + np.arange(size if self.windows else min(size, self.positions))
        rows, real = np.minimum(slots, batch.bounds[1:, None] - 1), slots < batch.bounds[1:, None]
        inputs: Arrays = {"ids": batch.ids, "places": real.ravel().nonzero()[0]}
        if self.embedding_width:
            inputs |= _image_inputs(batch, self.embedding_width)
        if not self.windows:
            return inputs | {"rows": rows, "row_mask": real}
        inputs |= self._attention_inputs(batch, rows, real)
        return inputs | _recurrence_inputs(batch) if self.is_recurrent else inputs

    def _attention_inputs(self, batch: Batch, rows: Ints, real: Any) -> Arrays:
        size = rows.shape[1]
        queries = rows[None] if size <= self.longest_whole else rows.reshape(-(-size // BLOCK), 1, -1)
        inputs: Arrays = {"positions": batch.positions, "queries": queries}
        for window in self.windows:
            if len(queries) == 1:
                keys, blocks = rows, np.array([0, size])
                mask = batch.visible(rows, rows, self.causal, window) & real[:, None]
            else:
                tokens = np.arange(len(batch))
                pairs = [_needed(batch.visible(part, tokens[None], self.causal, window)) for part in queries]
                keys, mask = (np.concatenate(parts, axis=-1) for parts in zip(*pairs, strict=True))
                blocks = np.cumsum([0, *(needed.size for needed, _ in pairs)])
            suffix = suffix_of(window)
            inputs |= {f"keys{suffix}": keys, f"blocks{suffix}": blocks, f"mask{suffix}": mask}
        if self.has_bias:
            of_keys = batch.positions[queries].transpose(1, 2, 0).repeat(np.diff(inputs["blocks"]), axis=2)
            inputs["offsets"] = batch.positions[inputs["keys"]][:, None] - of_keys
        return inputs

    def inputs(self, items: Sequence[Wanted], image_encoder: Any = None) -> Arrays:
        """All the inputs for these trees. The head gets one idle question, until its inputs are replaced."""
        batch = Batch([item.tree for item in items]).project(image_encoder)
        spans = span_bounds(items, batch.bounds)
        pooling = np.zeros((len(spans), len(batch)), np.float32)
        for weights, (start, stop) in zip(pooling, spans.tolist(), strict=True):
            weights[start:stop] = 1 / max(1, stop - start)
        head = {"known": np.zeros((1, self.width), np.float32), "options": _ONE, "owners": _ONE}
        head["reads"] = np.zeros((1, len(spans) + 1), np.float32)
        if self.embedding_width:
            head["shifts"] = np.zeros((2, self.embedding_width), np.float32)
        return {**self.torso_inputs(batch), "pooling": pooling, **head}


def _image_inputs(batch: Batch, width: int) -> Arrays:
    kept, added = np.ones(len(batch), np.float32), np.zeros((len(batch), width), np.float32)
    if batch.images:
        kept[batch.image_tokens] = 0
        added[batch.image_tokens] = np.concatenate([image.values for _, image in batch.images])
    for tokens, marks in batch.added:
        added[tokens] += marks
    return {"kept": kept, "added": added}


def _recurrence_inputs(batch: Batch) -> Arrays:
    def padded(parts: Sequence[Ints]) -> Ints:
        length = max(1, *map(len, parts))
        return np.stack([np.pad(part, (0, length - len(part)), constant_values=-1) for part in parts])

    trees, earlier = list(batch.parts()), np.arange(len(batch)) - 1
    for trunk, some in trees:
        earlier[trunk[:1]] = -1
        earlier[[branch[0] for branch in some]] = trunk[-1] if len(trunk) else -1
    trunks, branches = padded([trunk for trunk, _ in trees]), padded([b for _, some in trees for b in some])
    return {
        "trunks": trunks,
        "branches": branches,
        "branch_trees": batch.tree[branches[:, 0]],
        "part_places": np.concatenate([trunks, branches], axis=None).argsort()[-len(batch) :],
        "earlier": earlier,
    }


def suffix_of(window: int | None) -> str:
    return f"_{window}" if window else ""


def padded_size(tokens: int) -> int:
    """The queries that a tree has in attention. They follow from its own length, so no other tree moves its bits."""
    step = 16 if tokens <= SHORT // 2 else 32 if tokens <= SHORT else -(-tokens // BLOCK)
    return tokens + -tokens % step


def _needed(seen: Any) -> tuple[Ints, Any]:
    """Of a mask [1, queries, tokens]: the tokens [1, keys] that any query sees, and their columns."""
    keys = seen[0].any(axis=0).nonzero()[0]
    columns = slice(keys[0], keys[-1] + 1) if keys[-1] - keys[0] < len(keys) else keys
    return keys[None], seen[..., columns]


class GraphRuntime(Runtime):
    """A runtime for a model's ONNX graph. A subclass loads `model.export()`, and gives `run`."""

    runs_exports = True
    image_encoder: Any = None
    """If the graph takes images: what projects them. Whoever starts the runtime sets it."""

    def __init__(self, model: Runnable, device: Device) -> None:
        super().__init__(model, device)
        self.graph, self._recent = Graph.read(model.export()), RecentStates()
        self.most_options = self.graph.most_options

    @abstractmethod
    def run(self, inputs: Arrays) -> Sequence[Floats]:
        """Run the graph once, and return its outputs in order."""

    def logits(self, prompts: Sequence[Prompt]) -> Floats:
        reading = Reading(prompts)
        places = Places(reading.reads)
        done: list[Wanted] = []
        known, missing = [], reading.wanted[:1]  # the head runs only after a torso
        for item in reading.wanted[1:]:
            if item.is_recurring and (means := self._recent.get(item.key)) is not None:
                done.append(item)
                known.append(means)
            else:
                missing.append(item)
        *earlier, last = self._groups(missing)
        for group in earlier:
            known.append(self._run(group, self.graph.inputs(group, self.image_encoder))[0])
            done += group
        inputs = self.graph.inputs(last, self.image_encoder)
        column = np.argsort([row for item in (*last, *done) for row in item.spans.values()])
        inputs["known"] = np.concatenate([*known, inputs["known"]])
        inputs["reads"] = weights = np.zeros((len(reading.reads), len(column) + 1), np.float32)
        shares = reading.sizes[reading.query_rows] / reading.query_sizes[reading.query_owners]
        np.add.at(weights, (reading.query_owners, column[reading.query_rows]), shares)
        if len(reading.options):
            inputs["options"], inputs["owners"] = column[reading.options], places.scored[0]
        if width := self.graph.embedding_width:
            inputs["shifts"] = np.zeros((len(weights) + len(inputs["options"]), width), np.float32)
            for tree, rows in shifted_rows(prompts):
                inputs["shifts"][rows] = self.image_encoder.match(tree)[1]
        outputs = self._run(last, inputs)
        logits = np.full(places.shape, ABSENT, np.float32)
        if len(reading.options):
            logits[places.scored] = outputs[1]
        if len(places.classes):
            logits[places.stored] = outputs[2][places.stored[0], places.classes]
        return logits + biases(reading.reads) if any(read.bias for read in reading.reads) else logits

    def _groups(self, items: Sequence[Wanted]) -> Iterator[list[Wanted]]:
        """The trees that can share a call: short ones of one padded size."""
        by_size: dict[int, list[Wanted]] = {}
        for item in items:
            by_size.setdefault(padded_size(len(item.tree)), []).append(item)
        for size, alike in by_size.items():
            budget = self.pass_tokens if size <= SHORT else 0
            yield from by_budget(((item, len(item.tree)) for item in alike), budget)

    def _run(self, items: Sequence[Wanted], inputs: Arrays) -> Sequence[Floats]:
        outputs = self.run(inputs)
        if any(item.is_recurring for item in items):
            parts = np.split(outputs[0], np.cumsum([len(item.spans) for item in items[:-1]], dtype=int))
            pairs = zip(items, parts, strict=True)
            self._recent.update({item.key: means.copy() for item, means in pairs if item.is_recurring})
        return outputs
