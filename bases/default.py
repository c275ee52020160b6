"""Any transformers text model, and the answer to every hook that another plugin leaves out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zoo.plugins import Base, Cut, InputError, Readout, Torso, Training, hookimpl, load_model, read_config

if TYPE_CHECKING:
    import torch

PER_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers", "attention_layers")


@hookimpl
def zoo_truncate(base: Base, layers: int | None) -> Cut:
    config = read_config(base)
    if hasattr(config, "text_config"):
        config = config.text_config
    depth = getattr(config, "num_hidden_layers", None)
    if not isinstance(depth, int):
        raise InputError(f"{base.source}: its config gives no depth; it needs a `zoo_truncate` hook")
    if layers is not None and layers < depth:
        config.num_hidden_layers = layers
        for name in PER_LAYER_LISTS:
            if isinstance(vars(config).get(name), list):
                setattr(config, name, getattr(config, name)[:layers])
    return Cut(config, depth)


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    from transformers import MODEL_MAPPING

    if type(cut.config) not in MODEL_MAPPING or getattr(cut.config, "is_encoder_decoder", False):
        raise InputError(
            f"{base.source}: {cut.config.model_type!r} is not a plain causal or encoder model; "
            "it needs a plugin with a `zoo_load` hook"
        )
    return Torso(load_model(MODEL_MAPPING[type(cut.config)], base, cut, dtype), base)


@hookimpl
def zoo_readout() -> Readout:
    return Readout()


@hookimpl
def zoo_training() -> Training:
    return Training()


@hookimpl
def zoo_options(options: dict[str, Any]) -> dict[str, Any]:
    if options:
        raise InputError(f"unknown option {next(iter(options))!r}; this plugin takes no options")
    return {}
