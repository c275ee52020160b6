"""How many tokens a training pass may take, from a count of what the torso keeps for its backward pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

USABLE_MEMORY = 0.8
"""The rest is for the allocator's gaps, the kernels' workspaces and the device's own context."""
BYTES_A_TRAINED_WEIGHT = 4 + 8 + 2
"""Besides its value: a gradient, two moments, and the copy that autocast makes."""
WORKING_LAYERS = 4
"""A backward pass works in about the memory that this many average layers keep."""


def activation_bound(features: float, size: int) -> float:
    """At least what one token keeps for the backward pass, by the summed inputs and outputs of the linear layers."""
    return 1.5 * features * size


def saved_bytes(forward: Callable[[], object], model: nn.Module) -> int:
    """Count the activations that `forward` saves for a backward pass. It keeps none, so it needs little memory."""
    known = {StorageWeakRef(held.untyped_storage()) for held in (*model.parameters(), *model.buffers())}
    sizes = []

    def count(tensor: torch.Tensor) -> None:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in known and not _is_weight(tensor):
            known.add(storage)
            sizes.append(tensor.untyped_storage().nbytes())

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        forward()
    return sum(sizes)


def _is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a cast or a view of a trained weight, which does not grow with the tokens."""
    node = tensor.grad_fn
    while node and node.name().startswith(("ToCopy", "TBackward", "Permute", "Transpose")):
        node = node.next_functions[0][0]
    return hasattr(node, "variable")


@dataclass(frozen=True)
class Footprint:
    """The bytes that training takes on its device."""

    fixed: float
    """The weights, and the optimiser's state."""
    saved: float
    """What one token keeps for the backward pass, without checkpointing."""
    layers: int
    state: int
    """One token's input to one layer, which is all that checkpointing keeps."""

    def a_token(self, checkpointing: bool) -> float:
        kept = self.layers * self.state if checkpointing else self.saved
        return kept + min(1, WORKING_LAYERS / self.layers) * self.saved

    def affordable(self, memory: int, checkpointing: bool = False) -> int:
        """The tokens that fit in one pass."""
        return int((USABLE_MEMORY * memory - self.fixed) / max(1, self.a_token(checkpointing)))
