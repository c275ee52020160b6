"""Gemma 4 E2B: per-layer embeddings, two head sizes, and late layers that borrow their keys and values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo.plugins import Base, Cut, Readout, Torso, Training, hookimpl, load_model, read_config

if TYPE_CHECKING:
    import torch

    from zoo.plugins.batch import Batch, Ints


class GemmaTorso(Torso):
    causal = True
    packs = True

    @property
    def start_ids(self) -> list[int]:
        """The model needs `<bos>`, and the instruction-tuned tokenizer does not add it."""
        return [self.model.config.bos_token_id]

    def encode(self, batch: Batch, positions: Ints) -> torch.Tensor:
        """Layers that compute no keys or values cannot affect other tokens, so they run at `positions` only."""
        from transformers.models.gemma4.modeling_gemma4 import KVSharingDict

        from zoo.plugins.attention import Plan

        model, config = self.model, self.model.config
        if self.taps or not config.num_kv_shared_layers or not config.hidden_size_per_layer_input:
            return super().encode(batch, positions)
        inputs = self.inputs(batch)
        ids, position_ids = inputs["input_ids"][None], inputs["position_ids"][None]
        states = model.embed_tokens(ids)
        per_layer = model.project_per_layer_inputs(states, model.get_per_layer_inputs(ids))
        shared, first_late = KVSharingDict(None), config.num_hidden_layers - config.num_kv_shared_layers
        for layers, queries in ((range(first_late), None), (range(first_late, len(model.layers)), positions)):
            if queries is not None:
                keep = self.tensor(queries)
                states, per_layer, position_ids = states[:, keep], per_layer[:, keep], position_ids[:, keep]
            plan = Plan(batch, True, self.device, queries)
            rotary = {kind: model.rotary_emb(states, position_ids, kind) for kind in set(config.layer_types)}
            for index in layers:
                states = model.layers[index](
                    states,
                    per_layer[:, :, index],
                    shared_kv_states=shared,
                    position_embeddings=rotary[config.layer_types[index]],
                    plan=plan,
                )
        return model.norm(states)[0]


@hookimpl
def zoo_claims() -> list[str]:
    return ["gemma4", "gemma4_text"]


@hookimpl
def zoo_truncate(base: Base, layers: int | None) -> Cut:
    full = read_config(base).get_text_config()
    depth = full.num_hidden_layers
    if layers is None or layers >= depth:
        return Cut(full, depth)
    kinds, fields = full.layer_types[:layers], full.to_dict()
    fields["num_hidden_layers"] = layers
    fields["num_kv_shared_layers"] = max(0, layers - (depth - full.num_kv_shared_layers))
    fields["per_layer_config"] = {
        int(index): own for index, own in fields["per_layer_config"].items() if int(index) < layers
    }
    # The config insists that the last layer has full attention: agree, then put the truth back.
    config = type(full)(**{**fields, "layer_types": [*kinds[:-1], "full_attention"]})
    config.layer_types = kinds
    kept = slice(layers * full.hidden_size_per_layer_input)
    slices = {
        "embed_tokens_per_layer.weight": (slice(None), kept),
        "per_layer_model_projection.weight": (kept,),
    }
    return Cut(config, depth, slices)


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    from transformers import Gemma4TextModel

    names = [] if base.shapes_only else base.tensor_names()
    marker = "embed_tokens.weight"
    prefix = next((name.removesuffix(marker) for name in names if name.endswith(marker)), "")
    return GemmaTorso(load_model(Gemma4TextModel, base, cut, dtype, prefix=prefix), base)


@hookimpl
def zoo_readout() -> Readout:
    return Readout(order_free=True)


@hookimpl
def zoo_training() -> Training:
    return Training(targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"))
