"""ALBERT runs one set of weights many times. Each pass becomes a layer, to be cut and adapted on its own."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from zoo.plugins import Base, Cut, Torso, hookimpl, load_model, read_config

if TYPE_CHECKING:
    import torch


@hookimpl
def zoo_claims() -> list[str]:
    return ["albert"]


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    from torch import nn
    from transformers import AlbertModel

    model = load_model(AlbertModel, base, Cut(read_config(base), cut.full_depth), dtype)
    groups, kept = model.encoder.albert_layer_groups, cut.config.num_hidden_layers
    passes = (groups[index * len(groups) // cut.full_depth] for index in range(kept))
    model.encoder.albert_layer_groups = nn.ModuleList(map(copy.deepcopy, passes))
    model.config.num_hidden_layers = model.config.num_hidden_groups = kept
    torso = Torso(model, base)
    torso.layers_path = "encoder.albert_layer_groups"
    return torso
