"""The built-in runtime: the model's own torch module, with the quickest linear layers that the device has.

torch is imported when it is used, so that looking for another runtime does not need it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from zoo.plugins import CheckError, Device
from zoo.plugins.batch import Batch, Tree
from zoo.plugins.layout import Prompt
from zoo.plugins.questions import Floats
from zoo.plugins.runtime import Runnable, Runtime

if TYPE_CHECKING:
    from zoo.plugins.network import Network


def has_avx512() -> bool:
    import torch

    return bool(torch.cpu.get_capabilities().get("avx512_f"))


class TorchRuntime(Runtime):
    """torch, on any device."""

    network: Network

    def __init__(self, model: Runnable, device: Device) -> None:
        from zoo.parts.graphs import Graphs

        super().__init__(model, device)
        self.network = model.network()
        self.pass_tokens = self.network.pass_tokens
        if device.name.startswith("cuda") and not self.network.depths:
            self.network.encoder = Graphs(self.network.torso)
        elif device.dtype == "int8":
            self._quantise()
        elif not device.is_gpu and not model.shares_weights:
            self._arrange_weights()

    @classmethod
    def has_int8(cls) -> bool:
        from zoo.parts import int8

        return int8.is_available()

    def _quantise(self) -> None:
        from zoo.parts import int8

        if not self.has_int8():
            raise CheckError("this build of torch has no exact int8 kernel for this CPU")
        if not (sample := self.model.sample()):
            raise CheckError(f"the context window of {self.model.name} is too short to prepare it for int8")
        trees = [tree for prompt in sample for tree in prompt.trees]
        int8.quantise(self.network.torso.layers, partial(self._exercise, trees))

    def _arrange_weights(self) -> None:
        """With AVX-512, oneDNN is the quicker library; with AVX2, torch's default is."""
        from zoo.plugins import linears

        layers, dtype = self.network.torso.layers, self.network.model.dtype
        if has_avx512() and linears.can_pack(dtype):
            linears.pack(layers, partial(self._exercise, [Tree.plain([0, 0])]))

    def _exercise(self, trees: list[Tree]) -> None:
        batch = Batch(trees)
        self.network.torso.encode(batch, np.arange(len(batch)))

    def logits(self, prompts: Sequence[Prompt]) -> Floats:
        import torch

        with torch.inference_mode():
            logits = self.network(prompts).cpu().numpy()
        return logits if self.network.depths else logits[..., 0]
