"""The encoder of BART as a torso. The default plugin refuses a model that has a decoder."""

from typing import TYPE_CHECKING

from zoo.plugins import Base, Cut, Torso, hookimpl, load_model

if TYPE_CHECKING:
    import torch


@hookimpl
def zoo_claims() -> list[str]:
    return ["bart"]


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: "torch.dtype") -> Torso:
    from transformers import BartModel

    # The encoder's token table is stored once, under the whole model. So load that, with no decoder layers.
    cut.config.decoder_layers = 0
    return Torso(load_model(BartModel, base, cut, dtype).encoder, base)
