"""A frozen torso's summed states, stored on disk."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from zoo.plugins.network import Network
from zoo.registry.bases import Pinned
from zoo.store import Artifact, RowCache

TREES_A_WRITE = 2048


class StoredStates:
    """The states of every tree, in a file for each depth."""

    keeps_all = True

    def __init__(self, files: list[RowCache], width: int) -> None:
        self.files, self.width = files, width
        self._unwritten: dict[str, torch.Tensor] = {}

    def get(self, key: bytes) -> torch.Tensor | None:
        name = hashlib.sha256(key).hexdigest()
        if name in self._unwritten or not all(name in file for file in self.files):
            return self._unwritten.get(name)
        depths = [torch.frombuffer(bytearray(file[name]), dtype=torch.float32) for file in self.files]
        return torch.cat([sums.view(-1, self.width) for sums in depths], dim=1)

    def update(self, sums: Mapping[bytes, torch.Tensor]) -> None:
        self._unwritten |= {hashlib.sha256(key).hexdigest(): value.cpu() for key, value in sums.items()}
        if len(self._unwritten) >= TREES_A_WRITE:
            self.write()

    def write(self) -> None:
        for number, file in enumerate(self.files):
            columns = slice(number * self.width, (number + 1) * self.width)
            file.update((name, sums[:, columns].numpy().tobytes()) for name, sums in self._unwritten.items())
        self._unwritten = {}


@contextmanager
def storing_states(network: Network, base: Pinned, **inputs: Any) -> Iterator[None]:
    """Compute each state of an unchanged torso once, for all folds and seeds. Requests are never stored.

    `inputs` are whatever else the states depend on, such as the dtype.
    """
    images, previous = network.image_encoder and network.image_encoder.identity, network.cache
    with ExitStack() as stack:
        files = [
            stack.enter_context(
                RowCache(Artifact.of("states", base=base.identity, layers=depth, images=images, **inputs))
            )
            for depth in network.depths or [len(network.torso.layers)]
        ]
        network.cache = cache = StoredStates(files, network.torso.width)
        try:
            yield
            cache.write()
        finally:
            network.cache = previous
