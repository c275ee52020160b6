"""The encoder of a T5."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo.plugins import Base, Cut, Readout, Torso, hookimpl, load_model

if TYPE_CHECKING:
    import torch


class T5Torso(Torso):
    causal = False
    packs = False  # its position bias comes from token order, so options cannot share positions

    @property
    def window(self) -> int:
        """Relative positions set no limit of their own; this is the length that it was trained on."""
        return getattr(self.model.config, "n_positions", 512)


@hookimpl
def zoo_claims() -> list[str]:
    return ["t5"]


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    from transformers import T5EncoderModel

    return T5Torso(load_model(T5EncoderModel, base, cut, dtype), base)


@hookimpl
def zoo_readout() -> Readout:
    return Readout(order_free=False)
