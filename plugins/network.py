"""The one module from tokens to logits: the torso, the readout and the head."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from zoo.plugins.batch import Batch, Ints, Tree
from zoo.plugins.head import Head
from zoo.plugins.layout import Prompt, biases, by_budget
from zoo.plugins.reading import ABSENT, Places, Reading, Wanted, shifted_rows, span_bounds
from zoo.plugins.tensors import to_device
from zoo.plugins.torso import Torso


class StateEncoder(Protocol):
    """A torso, or a quicker stand-in for one."""

    def encode(self, batch: Batch, positions: Ints) -> torch.Tensor: ...


class StateCache(Protocol):
    """Summed states [spans, width] that need not be computed again, by their tree and spans."""

    keeps_all: bool
    """Whether it keeps every tree, as it can for a frozen torso, and not only the recurring trees of prompts."""

    def get(self, key: bytes) -> torch.Tensor | None: ...

    def update(self, sums: Mapping[bytes, torch.Tensor]) -> None: ...


def shifted(states: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """States plus shifts, which count in units of each state's length, and are cut or padded to its width."""
    lengths = states.detach().square().sum(dim=-1, keepdim=True).sqrt()
    return states + lengths * nn.functional.pad(shifts, (0, states.shape[-1] - shifts.shape[-1]))


class Network(nn.Module):
    """A decision model in torch. With `depths`, it has a head on the output of each of those layers."""

    heads: Any
    """A `ModuleList` of `Head`."""

    def __init__(
        self, torso: Torso, heads: Sequence[Head] = (), image_encoder: Any = None, depths: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.torso, self.heads, self.image_encoder = torso, nn.ModuleList(heads), image_encoder
        self.model, self.projector = torso.model, image_encoder and image_encoder.projector
        self.depths = list(depths)
        self.encoder: StateEncoder = torso
        self.cache: StateCache | None = None
        self.pass_tokens = sys.maxsize
        """The most tokens that the torso takes at once, unless one tree is longer."""

    def forward(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        """The logits [reads, most options, heads] of the prompts' reads, padded with `ABSENT`."""
        reads, tensor = [read for prompt in prompts for read in prompt.reads], self.torso.tensor
        if self.heads[0].reads_tokens:
            return self.heads[0].temper(self._score_tokens(prompts), reads)[..., None]
        places = Places(reads)
        scored, stored = (tensor(np.stack(indices)) for indices in (places.scored, places.stored))
        queries, options = (states.chunk(len(self.heads), dim=1) for states in self._shifted(prompts))
        logits, bias = [], tensor(biases(reads)) if any(read.bias for read in reads) else 0
        with torch.autocast(self.torso.device.type, enabled=False):
            for number, head in enumerate(self.heads):
                padded = queries[number].new_full(places.shape, ABSENT)
                if len(scored[0]):
                    padded[scored[0], scored[1]] = head(queries[number], options[number], scored[0])
                if len(stored[0]):
                    every = head.score_classes(queries[number])
                    padded[stored[0], stored[1]] = every[stored[0], tensor(places.classes)]
                logits.append(head.temper(padded, reads) + bias)
        return torch.stack(logits, dim=-1)

    def _shifted(self, prompts: Sequence[Prompt]) -> Sequence[torch.Tensor]:
        """The `states`, shifted by what a tower finds of their words in the prompts' images."""
        states = self.states(prompts)
        if not (self.image_encoder and (matched := shifted_rows(prompts))):
            return states
        rows = self.torso.tensor(np.concatenate([rows for _, rows in matched]))
        shifts = torch.cat([self.image_encoder.match(tree)[1] for tree, _ in matched])
        every = torch.cat(states).unflatten(1, (len(self.heads), -1))
        every = every.index_copy(0, rows, shifted(every[rows], shifts[:, None]))
        return every.flatten(1).split([len(part) for part in states])

    def _score_tokens(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        """The logits [reads, most options] of a head that reads every token of a question's tree."""
        batch = self.batch([tree for prompt in prompts for tree in prompt.trees])
        states = self.encoder.encode(batch, np.arange(len(batch))).float()
        of_trees, logits = iter(states.split(np.diff(batch.bounds).tolist())), []
        with torch.autocast(self.torso.device.type, enabled=False):
            for prompt in prompts:
                trees = [next(of_trees) for _ in prompt.trees]
                logits += [
                    self.heads[0].score_tokens(trees[read.query[0].tree], read) for read in prompt.reads
                ]
        return nn.utils.rnn.pad_sequence(logits, batch_first=True, padding_value=ABSENT)

    def states(self, prompts: Sequence[Prompt]) -> tuple[torch.Tensor, torch.Tensor]:
        """What the heads read, in fp32: queries [reads, width] and options [options, width].

        With `depths`, the states of each stand side by side in the width.
        """
        reading, tensor = Reading(prompts), self.torso.tensor
        sums = self._sums(reading.wanted)
        queries = sums.new_zeros(len(reading.reads), sums.shape[1])
        queries = queries.index_add(0, tensor(reading.query_owners), sums[tensor(reading.query_rows)])
        options = sums[tensor(reading.options)] / tensor(reading.sizes[reading.options])[:, None]
        return queries / tensor(reading.query_sizes)[:, None], options

    def _sums(self, wanted: list[Wanted]) -> torch.Tensor:
        """The summed states [spans, width] of every wanted span, by its row."""
        cache, found, done, missing = self.cache, [], [], []
        for item in wanted:
            key = item.key if cache is not None and (cache.keeps_all or item.is_recurring) else None
            if cache is not None and key and (sums := cache.get(key)) is not None:
                found.append(to_device(sums, self.torso.device))
                done.append(item)
            else:
                missing.append((item, key))
        for group in by_budget(((pair, len(pair[0].tree)) for pair in missing), self.pass_tokens):
            items = [item for item, _ in group]
            found.append(sums := self._encode(items))
            done += items
            if cache is not None and any(key for _, key in group):
                parts = sums.detach().split([len(item.spans) for item in items])
                cache.update({key: part.clone() for (_, key), part in zip(group, parts, strict=True) if key})
        order = np.argsort([row for item in done for row in item.spans.values()])
        return torch.cat(found)[self.torso.tensor(order)]

    def _encode(self, items: list[Wanted]) -> torch.Tensor:
        batch, tensor = self.batch([item.tree for item in items]), self.torso.tensor
        spans = span_bounds(items, batch.bounds)
        lengths = spans[:, 1] - spans[:, 0]
        span_of_token = np.repeat(np.arange(len(spans)), lengths)
        tokens = np.arange(lengths.sum()) + (spans[:, 1] - lengths.cumsum())[span_of_token]
        positions, slots = np.unique(tokens, return_inverse=True)
        is_frozen = self.cache is not None and self.cache.keeps_all
        with (
            self.torso.tapped(self.depths),
            torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen),
        ):
            states = self.encoder.encode(batch, positions).float()[tensor(slots)]
        return states.new_zeros(len(spans), states.shape[1]).index_add(0, tensor(span_of_token), states)

    def batch(self, trees: Sequence[Tree]) -> Batch:
        """The trees as the torso takes them, with their images projected."""
        return Batch(trees).project(self.image_encoder)
