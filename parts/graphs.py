"""CUDA graphs. A short request is a thousand tiny kernels, and launching them takes longer than running them."""

import logging
from collections.abc import Callable, Hashable

import numpy as np
import torch

from zoo.plugins import Torso
from zoo.plugins.batch import Batch, Ints, Tree
from zoo.plugins.errors import first_line
from zoo.plugins.gpu_plan import GpuPlan

BUCKETS = (64, 96, 128, 192, 256, 384, 512)
TOLERANCE = 0.05
"""Relative, over all the states. Other shapes take other kernels, which round bf16 differently."""

Run = Callable[[], torch.Tensor]


def capture(run: Run, device: torch.device) -> Run:
    """A function that replays `run`'s kernels on the same memory, and returns the same tensor."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set up their workspaces on a first call
            run()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = run()

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay


def padded_to(batch: Batch, size: int, causal: bool, is_decoy: bool = False) -> Batch:
    """Padding that no token sees. In a causal torso it lengthens the last row, which keeps the batch's form.

    A decoy has that form too, but other tokens, in other places.
    """
    count, trees = size - len(batch), list(batch.trees)
    place, sides = (0, (count, 0)) if is_decoy else (-1, (0, count))
    if causal or is_decoy:
        fields = trees[place].ids, trees[place].positions, trees[place].branch, trees[place].leaf
        ids, positions, branch, leaf = (np.pad(values, sides, mode="edge") for values in fields)
        trees[place] = Tree(ids[::-1] if is_decoy else ids, positions, branch, leaf)
    elif count:
        zeros = np.zeros(count, np.int64)
        trees.append(Tree(zeros, zeros, zeros + 1, zeros))
    return Batch(trees)


class Graph:
    def __init__(self, torso: Torso, batch: Batch) -> None:
        like = torso.plan(batch)
        self.torso, self.plan = torso, GpuPlan(like.batch, like.causal, like.device, like.bias, is_fixed=True)
        self.inputs = {name: tensor[None].clone() for name, tensor in torso.inputs(batch).items()}
        self.replay = capture(self._run, torso.device)

    def _run(self) -> torch.Tensor:
        self.plan.masks.clear()  # so that building them is part of the graph
        return self.torso.run(**self.inputs, plan=self.plan)[0]

    def __call__(self, batch: Batch) -> torch.Tensor:
        for name, tensor in self.torso.inputs(batch).items():
            self.inputs[name].copy_(tensor)
        self.plan.refill(batch)
        return self.replay()


class Graphs:
    """Encodes as its torso does. A length and form that come twice get a graph, which must agree with the torso."""

    def __init__(self, torso: Torso) -> None:
        self.torso, self.is_on = torso, torso.packs
        self.graphs: dict[Hashable, Graph] = {}
        self._seen: set[Hashable] = set()

    def encode(self, batch: Batch, positions: Ints) -> torch.Tensor:
        torso, size = self.torso, next((size for size in BUCKETS if size >= len(batch)), 0)
        if not self.is_on or not size or batch.images or (form := torso.form(batch)) is None:
            return torso.encode(batch, positions)

        def replayed() -> torch.Tensor:
            return self.graphs[size, form](padded_to(batch, size, torso.causal))[torso.tensor(positions)]

        if (size, form) in self.graphs:
            return replayed()
        plain = torso.encode(batch, positions)
        if (size, form) in self._seen:
            try:  # it is captured on another batch than it is checked on, so that a stale input would show
                self.graphs[size, form] = Graph(torso, padded_to(batch, size, torso.causal, is_decoy=True))
                if not (replayed() - plain).norm() <= TOLERANCE * plain.norm():
                    raise RuntimeError("their answers differ from the plain ones")
            except RuntimeError as error:
                logging.getLogger("zoo").warning(f"Going on without CUDA graphs: {first_line(error)}")
                self.is_on, self.graphs = False, {}
        self._seen.add((size, form))
        return plain
