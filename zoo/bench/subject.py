"""What is timed: one base with a random adapter and head, written out in our format and in the peer's."""

import json
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zoo.bench import peer
from zoo.bench.processes import Process, python
from zoo.data.requests import Request
from zoo.inference.runtimes import choose
from zoo.model.precision import of_floats
from zoo.model.prompts import prompt_spec
from zoo.model.weights import Weights
from zoo.packages.foreign import writer
from zoo.packages.loading import Package, find_model
from zoo.packages.portable import to_portable
from zoo.packages.writing import write_files
from zoo.plugins import CheckError, Device, InputError, Torso
from zoo.plugins.batch import Batch, Tree
from zoo.plugins.linear import watching
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings
from zoo.training.decision_module import DecisionModule

ZOO, PEER, COMPACT = "zoo", "peer", "zoo, compact"
PEERS_LAYOUT: dict[str, Any] = {"layout": "strands", "readout": "last", "head_start": "random"}


class Subject:
    """With `cut`, there is also a package of only that many layers."""

    def __init__(
        self,
        base: Pinned,
        layers: int,
        cut: int | None,
        device: Device,
        folder: Path,
        with_peer: bool,
        runtime: str = "auto",
    ) -> None:
        self.asked_runtime = runtime
        self.base, self.layers, self.cut, self.device, self.folder = base, layers, cut, device, folder
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            depths = [layers, cut] if cut else []
            student = DecisionModule(base, layers, Settings(**PEERS_LAYOUT), of_floats(device), depths=depths)
            for factor in student.trained.values():
                factor.data.normal_(std=0.01)
        self.prompt_encoder, self.notice = student.prompt_encoder, student.advice.notice
        self.targets = sorted({key.split(".")[-3] for key in student.trained})
        self._weights_a_token, self._weights_a_read = _linear_weights(student.torso)
        for index, name in enumerate([ZOO, "cut"][: len(student.heads)]):
            (folder / name).mkdir()
            write_files(folder / name, student.weights(index).on_trial(), {"scores": {}})
        self.peer_absent = self._write_for_peer(student.weights()) if with_peer else "it was left out"
        self.compact = prompt_spec(base, student.torso, Settings.model_validate({}))

    def _write_for_peer(self, weights: Weights) -> str | None:
        if not peer.is_installed():
            return "strands-decider is not installed"
        (self.folder / PEER).mkdir()
        try:
            writer("strands").ask("write_package", model=to_portable(weights), folder=self.folder / PEER)
        except InputError as error:
            return str(error)
        return None

    def forward_flops(self, tokens: float, reads: float) -> float:
        """Two for each weight of a frozen linear layer, and each position that the layer really runs at."""
        return 2 * (self._weights_a_token * tokens + self._weights_a_read * reads)

    def answering_flops(self, tokens: int, rounds: list[list[dict[str, Any]]]) -> float:
        """For these rounds of requests, which took `tokens`. The head reads each option, and the query."""
        questions = [
            q for requests in rounds for raw in requests for q in Request.parse(raw, {}).questions.values()
        ]
        return self.forward_flops(tokens, sum(len(question.names) + 1 for question in questions))

    def ours(
        self, role: str, device: Device | None = None, **arguments: Any
    ) -> AbstractContextManager[Process]:
        device = device or self.device
        arguments |= {"device": device.name, "precision": device.dtype}
        return python(f"{ZOO} in {device.dtype}", "-m", "zoo.bench.ours", role, json.dumps(arguments))

    def runtime(self, device: Device) -> str:
        """The runtime that was asked for or, for `auto`, the one that a busy model ends up in."""
        if self.asked_runtime != "auto":
            return self.asked_runtime
        return settled(find_model(self.folder / ZOO), device)

    def answering(self, side: str = ZOO, dtype: Any = None) -> AbstractContextManager[Process]:
        """`side` names a package: ours, the cut one, or the peer's."""
        if side == PEER:
            return python("the peer", "-c", peer.ANSWERING, self.folder / PEER, self.device.name)
        device = replace(self.device, dtype=dtype or self.device.dtype)
        return self.ours(
            "answering",
            device,
            package=str(self.folder / side),
            compact=self.compact.model_dump(),
            runtime=self.runtime(device),
        )


def settled(model: Package, device: Device) -> str:
    """Compile the model as `auto` would in time, and return the runtime that it then takes."""
    tried: set[str | None] = set()
    while (choice := choose(model.stored, model.digest, device))[1] not in {None, *tried}:
        tried.add(choice[1])
        with suppress(
            InputError, CheckError
        ):  # a refusal or a failed check is kept, and passed over next time
            model.decider(device.name, device.dtype, str(choice[1]))
    return choice[0]


@torch.no_grad()
def _linear_weights(torso: Torso) -> tuple[int, int]:
    """Those that run at every token, and those that run only where the head reads."""
    sizes, length = {False: 0, True: 0}, min(256, torso.window)

    def on_call(module: Any, inputs: torch.Tensor) -> None:
        sizes[inputs[..., 0].numel() < length] += module.weight.numel()

    with watching(torso.layers, on_call):
        torso.encode(Batch([Tree.plain([0] * length)]), np.array([1]))
    return sizes[False], sizes[True]
