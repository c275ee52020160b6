"""MiniCPM5. Its config says `llama`, so it claims no model type: a registry entry must name it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo.plugins import Base, Cut, Readout, Torso, hookimpl, load_model

if TYPE_CHECKING:
    import torch


class MiniCPMTorso(Torso):
    causal = True
    packs = True

    @property
    def start_ids(self) -> list[int]:
        """`<s>`, although the tokenizer's `add_bos_token` is false."""
        return [self.model.config.bos_token_id]


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    from transformers import LlamaModel

    return MiniCPMTorso(load_model(LlamaModel, base, cut, dtype), base)


@hookimpl
def zoo_readout() -> Readout:
    return Readout(order_free=True)
