"""A model in its package's folder, whose tensors are read only if a runtime needs them. No torch is imported."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.model.spec import TOKENIZER, Spec, read_spec
from zoo.plugins import InputError
from zoo.plugins.errors import explaining_lite
from zoo.plugins.graph import DESCRIPTION

if TYPE_CHECKING:
    from zoo.model.weights import Weights
    from zoo.plugins.network import Network


@dataclass(frozen=True)
class StoredModel:
    """What a `Decider` needs of a package. `Weights` has the same three names for a model in memory."""

    name: str
    folder: Path

    @cached_property
    def spec(self) -> Spec:
        return read_spec(self.folder)

    @property
    def tokenizer_json(self) -> str:
        return (self.folder / TOKENIZER).read_text(encoding="utf-8")

    def network(self, *arguments: Any) -> Network:
        return self.weights.network(*arguments)

    @property
    def is_export(self) -> bool:
        """Whether the package holds an ONNX graph, in place of tensors for torch."""
        return (self.folder / DESCRIPTION).is_file()

    @cached_property
    def weights(self) -> Weights:
        if self.is_export:
            raise InputError(
                f"{self.name} is an ONNX export, which can only answer, and not in torch; "
                "use the model that it was exported from"
            )
        with explaining_lite(f"{self.name}, which is not an ONNX export (`zoo pack --format onnx`),"):
            from zoo.model.weights import Weights

        return Weights.read(self.folder)
