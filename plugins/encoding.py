"""Three ways to run a batch through a torso. Each returns the states at `positions`, in their order."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from zoo.plugins.attention import Plan
from zoo.plugins.batch import Batch, Ints

if TYPE_CHECKING:
    from zoo.plugins.torso import Torso

MAX_PADDING = 0.25
MAX_PADDED_TOKENS = 16384


def packed(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """One sequence with no padding; each state runs once. Needs `torso.packs`."""
    inputs = {name: tensor[None] for name, tensor in torso.inputs(batch).items()}
    plan = Plan(batch, torso.causal, torso.device)
    return torso.run(**inputs, plan=plan)[0][torso.tensor(positions)]


def padded(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """Each question in a right-padded row of its own, behind a copy of its state. Suits any model."""
    rows = [np.concatenate([trunk, branch]) for trunk, branches in batch.parts() for branch in branches]
    gather = _Gather(torso, batch, positions)
    for group in _similar_lengths(rows):
        gather.run(group)
    return gather.result()


def forked(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """Like `padded`, but a state with several questions runs once, and they continue from its cache."""
    if torch.is_grad_enabled():  # checkpointing drops a cache, and recurrent ones are written in place
        return padded(torso, batch, positions)
    from transformers import DynamicCache

    gather, alone = _Gather(torso, batch, positions), []
    for trunk, branches in batch.parts():
        if len(branches) == 1 or not len(trunk):
            alone += [np.concatenate([trunk, branch]) for branch in branches]
            continue
        cache = DynamicCache(config=torso.model.config)
        gather.run([trunk], cache=cache, use_cache=True)
        for group in _similar_lengths(branches, len(trunk)):
            fork = copy.deepcopy(cache)
            fork.reorder_cache(torch.zeros(len(group), dtype=torch.long, device=torso.device))
            gather.run(group, cache=fork, use_cache=True)
    for group in _similar_lengths(alone):
        gather.run(group)
    return gather.result()


def _similar_lengths(rows: list[Ints], cached: int = 0) -> Iterator[list[Ints]]:
    group: list[Ints] = []
    for row in sorted(rows, key=len, reverse=True):
        if group and (
            len(row) < (1 - MAX_PADDING) * len(group[0]) - 8
            or (len(group) + 1) * (len(group[0]) + cached) > MAX_PADDED_TOKENS
        ):
            yield group
            group = []
        group.append(row)
    if group:
        yield group


class _Gather:
    """Runs right-padded rows of batch indices, and keeps only the states that were asked for."""

    def __init__(self, torso: Torso, batch: Batch, positions: Ints) -> None:
        self.torso, self.positions = torso, positions
        self.inputs = torso.inputs(batch)
        self.wanted = np.zeros(len(batch), bool)
        self.wanted[positions] = True
        self.indices: list[Ints] = []
        self.states: list[torch.Tensor] = []

    def run(self, rows: list[Ints], **options: Any) -> None:
        torso, lengths = self.torso, np.array([len(row) for row in rows])
        index = np.stack([np.pad(row, (0, lengths.max() - len(row)), mode="edge") for row in rows])
        real = np.arange(index.shape[1]) < lengths[:, None]
        inputs = {name: tensor[torso.tensor(index)] for name, tensor in self.inputs.items()}
        if "cache" not in options:
            inputs["attention_mask"] = torso.tensor(real.astype(np.int64))
        keep = real & self.wanted[index]
        self.states.append(torso.run(**inputs, **options)[torso.tensor(keep)])
        self.indices.append(index[keep])

    def result(self) -> torch.Tensor:
        slot = np.zeros(len(self.wanted), np.int64)
        indices = np.concatenate(self.indices)
        slot[indices] = np.arange(len(indices))
        return torch.cat(self.states)[self.torso.tensor(slot[self.positions])]
