"""The two ways to run a batch through a torso. Each returns the states at `positions`, [positions, width]."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from zoo.plugins import gpu_plan
from zoo.plugins.batch import Batch, Ints, Tree

if TYPE_CHECKING:
    from zoo.plugins.torso import Torso

MAX_PADDING = 0.25
MAX_PADDED_TOKENS = 16384
FILLER_TOKENS = 256
HEADROOM = (2.0, 1.5, 1.25)
"""The first passes of a training run are padded to so many times their tokens, which makes sizes for later ones."""
OPEN_PASSES = 10
"""After so many passes, a run takes a new size only if none of its sizes is large enough."""

Row = TypeVar("Row", bound=Sized)


class PassSizes:
    """The few sizes that a GPU's passes are padded to, so that nothing compiles or plans anew after the first.

    A training run gives its `budget` of tokens, which no padding exceeds by as much as a tile.
    """

    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget
        self._sizes: dict[str, list[int]] = {}

    def __call__(self, count: int, of: str = "tokens") -> int:
        """Return the size for a pass with `count` tokens, or with so many of something else."""
        if self.budget is None or not torch.is_grad_enabled():
            return gpu_plan.padded_size(count)
        used = self._sizes.setdefault(of, [])
        if len(used) >= OPEN_PASSES and max(used) >= count:
            return min(size for size in used if size >= count)
        wanted = int(count * HEADROOM[len(used)]) if len(used) < len(HEADROOM) else count
        most = max(count, self.budget)
        used.append(min(gpu_plan.padded_size(wanted), most + -most % gpu_plan.TILE))
        return used[-1]


def filled(torso: Torso, batch: Batch) -> Batch:
    """Return the batch as it is run. On a GPU, rows that nothing reads follow it, up to one of a few sizes."""
    if torso.device.type not in gpu_plan.DEVICES:
        # oneDNN rounds a product of one row differently from all others.
        return Batch([*batch.trees] * 2) if len(batch) == 1 and not batch.images else batch
    missing, most = torso.pass_sizes(len(batch)) - len(batch), min(FILLER_TOKENS, torso.window)
    fillers = [Tree.plain([0] * min(most, missing - done)) for done in range(0, missing, most)]
    longer = Batch([*batch.trees, *fillers])
    longer.images, longer.added = batch.images, batch.added
    return longer


def packed(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """Run the batch as one sequence, in which each state runs once. It needs `torso.packs`."""
    batch = filled(torso, batch)
    inputs = {name: tensor[None] for name, tensor in torso.inputs(batch).items()}
    states = torso.run(**inputs, plan=torso.plan(batch)).squeeze(0)
    return states if len(positions) == len(batch) else states.index_select(0, torso.tensor(positions))


def padded(torso: Torso, batch: Batch, positions: Ints) -> torch.Tensor:
    """Run each question in a right-padded row of its own, behind a copy of its state. It suits any model."""
    rows = [np.concatenate([trunk, branch]) for trunk, branches in batch.parts() for branch in branches]
    inputs, wanted = torso.inputs(batch), np.zeros(len(batch), bool)
    wanted[positions] = True
    states, kept = [], []
    for length, group in padded_groups(rows, MAX_PADDED_TOKENS, torso.device, partial(padded_length, torso)):
        index = np.stack([np.pad(row, (0, length - len(row)), mode="edge") for row in group])
        real = np.arange(length) < np.array([len(row) for row in group])[:, None]
        gathered = {name: tensor[torso.tensor(index)] for name, tensor in inputs.items()}
        keep = real & wanted[index]
        every = torso.run(**gathered, attention_mask=torso.tensor(real.astype(np.int64))).flatten(0, 1)
        states.append(every[torso.tensor(np.flatnonzero(keep))])
        kept.append(index[keep])
    slot = np.zeros(len(batch), np.int64)
    slot[np.concatenate(kept)] = np.arange(sum(map(len, kept)))
    return torch.cat(states)[torso.tensor(slot[positions])]


def padded_length(torso: Torso, length: int) -> tuple[int, bool]:
    """Return the length that a row is padded to, and whether it fills the window.

    Every other row gets some padding, because a group with none would take another kernel, which has no mask.
    """
    step = max(4, 2 ** length.bit_length() // 32)
    longer = min(length + step - length % step, max(length, torso.window))
    return longer, longer == length


def padded_groups(
    rows: Iterable[Row], most_tokens: int, device: torch.device, kind_of: Callable[[int], tuple[int, ...]]
) -> Iterator[tuple[int, list[Row]]]:
    """Yield the groups of rows to run together, each with the length to pad it to.

    Rounding follows the padded length. So, for answers on a CPU, a row's length alone decides it: `kind_of`
    gives that padded length, and then anything else that a group must share. In training and on a GPU, where
    fewer groups matter more, rows of similar lengths are padded to the longest. On a GPU that is rounded up as
    well: before torch 2.14, a mask and one key head give wrong values on CUDA at lengths of 1 mod 32.
    """
    ordered = sorted(rows, key=len, reverse=True)
    if device.type == "cpu" and not torch.is_grad_enabled():
        for (length, *_), alike in groupby(ordered, lambda row: kind_of(len(row))):
            while group := list(islice(alike, max(1, most_tokens // length))):
                yield length, group
        return

    def longest(rows: list[Row]) -> int:
        return len(rows[0]) if device.type == "cpu" else kind_of(len(rows[0]))[0]

    group = []
    for row in ordered:
        if group and (
            len(row) < (1 - MAX_PADDING) * len(group[0]) - 8 or (len(group) + 1) * len(group[0]) > most_tokens
        ):
            yield longest(group), group
            group = []
        group.append(row)
    if group:
        yield longest(group), group
