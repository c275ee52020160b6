"""Two ways to run a batch through a torso. Each returns the states at `positions`, in their order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from zoo.plugins.batch import Batch, Ints

if TYPE_CHECKING:
    from zoo.plugins.torso import Torso

MAX_PADDING = 0.25
MAX_PADDED_TOKENS = 16384

Row = TypeVar("Row", bound=Sized)


def packed(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """One sequence with no padding; each state runs once. Needs `torso.packs`."""
    inputs = {name: tensor[None] for name, tensor in torso.inputs(batch).items()}
    return torso.run(**inputs, plan=torso.plan(batch))[0][torso.tensor(positions)]


def padded(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """Each question in a right-padded row of its own, behind a copy of its state. Suits any model."""
    rows = [np.concatenate([trunk, branch]) for trunk, branches in batch.parts() for branch in branches]
    inputs, wanted = torso.inputs(batch), np.zeros(len(batch), bool)
    wanted[positions] = True
    states, kept = [], []
    for group in similar_lengths(rows, MAX_PADDED_TOKENS):
        index = np.stack([np.pad(row, (0, len(group[0]) - len(row)), mode="edge") for row in group])
        real = np.arange(index.shape[1]) < np.array([len(row) for row in group])[:, None]
        own = {name: tensor[torso.tensor(index)] for name, tensor in inputs.items()}
        keep = real & wanted[index]
        states.append(
            torso.run(**own, attention_mask=torso.tensor(real.astype(np.int64)))[torso.tensor(keep)]
        )
        kept.append(index[keep])
    slot = np.zeros(len(batch), np.int64)
    slot[np.concatenate(kept)] = np.arange(sum(map(len, kept)))
    return torch.cat(states)[torso.tensor(slot[positions])]


def similar_lengths(rows: Iterable[Row], most_tokens: int) -> Iterator[list[Row]]:
    """Groups to pad together, each with its longest row first."""
    group: list[Row] = []
    for row in sorted(rows, key=len, reverse=True):
        if group and (
            len(row) < (1 - MAX_PADDING) * len(group[0]) - 8 or (len(group) + 1) * len(group[0]) > most_tokens
        ):
            yield group
            group = []
        group.append(row)
    if group:
        yield group
