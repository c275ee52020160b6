"""Gemma 4 E2B: per-layer embeddings, two head sizes, and late layers that borrow their keys and values."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zoo.plugins import (
    Base,
    Cut,
    Features,
    Frame,
    InputError,
    Readout,
    Torso,
    Tower,
    Training,
    hookimpl,
    load_model,
    read_config,
)
from zoo.plugins.vision import OwnTower

if TYPE_CHECKING:
    import torch

    from zoo.plugins.batch import Batch, Ints

TABLE = "embed_tokens_per_layer.weight"


class GemmaTorso(Torso):
    causal = True
    packs = True
    stand_ins = (TABLE,)
    look_up: Callable[[Ints], torch.Tensor]
    """Rows of the per-layer table. A function, so that copying a torso does not copy the table."""

    @property
    def start_ids(self) -> list[int]:
        """The model needs `<bos>`, and the instruction-tuned tokenizer does not add it."""
        return [self.model.config.bos_token_id]

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Per-layer embeddings are looked up by id; an image's tokens take the padding token's."""
        import numpy as np

        from zoo.plugins import gpu_plan
        from zoo.plugins.tensors import to_device

        config, ids = self.model.config, batch.ids
        if batch.images:
            ids = ids.copy()
            ids[batch.image_tokens] = config.pad_token_id
        inputs = {"inputs_embeds": self.embed(batch), "position_ids": self.tensor(batch.positions)}
        if config.hidden_size_per_layer_input:
            if self.device.type in gpu_plan.DEVICES:  # the table is on the host: send each of its rows once
                distinct, places = np.unique(ids, return_inverse=True)
                rows = to_device(self.look_up(distinct), self.device).index_select(0, self.tensor(places))
            else:
                rows = self.look_up(ids)
            rows = rows.to(self.device, self.model.dtype).unflatten(1, (len(self.layers), -1))
            inputs["per_layer_inputs"] = rows * self.model.embed_tokens_per_layer.embed_scale.to(rows.dtype)
        return inputs

    def encode(self, batch: Batch, positions: Ints) -> torch.Tensor:
        """Layers that compute no keys or values cannot affect other tokens, so they run at `positions` only."""
        import numpy as np
        from transformers.models.gemma4.modeling_gemma4 import KVSharingDict

        from zoo.plugins import encoding, gpu_plan

        model, config = self.model, self.model.config
        if self.taps or not config.num_kv_shared_layers or not config.hidden_size_per_layer_input:
            return super().encode(batch, positions)
        # oneDNN rounds a product of one row differently from all others, so a lone position runs twice.
        count = max(2, len(positions))
        count = self.pass_sizes(count, "positions") if self.device.type in gpu_plan.DEVICES else count
        wanted = np.pad(positions, (0, count - len(positions)), mode="edge")
        batch = encoding.filled(self, batch)
        plan = self.plan(batch)
        inputs = {name: tensor[None] for name, tensor in self.inputs(batch).items()}
        states, position_ids = inputs["inputs_embeds"], inputs["position_ids"]
        per_layer = model.project_per_layer_inputs(states, inputs["per_layer_inputs"])
        shared, first_late = KVSharingDict(None), config.num_hidden_layers - config.num_kv_shared_layers
        for layers, queries in ((range(first_late), None), (range(first_late, len(model.layers)), wanted)):
            if queries is not None:
                keep, plan = self.tensor(queries), plan.at(queries)
                states, per_layer, position_ids = states[:, keep], per_layer[:, keep], position_ids[:, keep]
            rotary = {kind: model.rotary_emb(states, position_ids, kind) for kind in set(config.layer_types)}
            for index in layers:
                states = model.layers[index](
                    states,
                    per_layer[:, :, index],
                    shared_kv_states=shared,
                    position_embeddings=rotary[config.layer_types[index]],
                    plan=plan,
                )
        return model.norm(states)[0, : len(positions)]


class GemmaTower(OwnTower):
    @property
    def frame(self) -> Frame:
        return Frame([self.base.config["boi_token_id"]], [self.base.config["eoi_token_id"]])

    def load(self, config: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        import torch
        from transformers import Gemma4ImageProcessorPil, Gemma4VisionModel
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        if config.text_config.use_bidirectional_attention:
            raise InputError(f"{self.base.source} attends both ways within an image, which is not supported")
        vision, key = config.vision_config, "embedding_projection.weight"
        root = self.base.prefix_of(f"embed_vision.{key}")
        cut = Cut(vision, vision.num_hidden_layers)
        tower = load_model(Gemma4VisionModel, self.base, cut, dtype, f"{root}vision_tower.")
        embedder = Gemma4MultimodalEmbedder(vision, config.text_config).to(dtype)
        embedder.load_state_dict({key: self.base.tensor(f"{root}embed_vision.{key}")})
        return Gemma4ImageProcessorPil.from_dict(self.processor_settings), torch.nn.ModuleList(
            [tower, embedder]
        )

    def encode(self, model: Any, inputs: Any) -> Features:
        tower, embedder = model
        output = tower(pixel_values=inputs["pixel_values"], pixel_position_ids=inputs["image_position_ids"])
        return Features(embedder(output.last_hidden_state))


@hookimpl
def zoo_claims() -> list[str]:
    return ["gemma4", "gemma4_text"]


@hookimpl
def zoo_truncate(base: Base, layers: int | None) -> Cut:
    full = read_config(base).get_text_config()
    depth, fields = full.num_hidden_layers, full.to_dict()
    layers = min(layers or depth, depth)
    kinds = (base.config.get("text_config", base.config).get("layer_types") or full.layer_types)[:layers]
    fields["num_hidden_layers"] = layers
    fields["num_kv_shared_layers"] = max(0, layers - (depth - full.num_kv_shared_layers))
    fields["per_layer_config"] = {
        int(index): layer
        for index, layer in fields.get("per_layer_config", {}).items()
        if int(index) < layers
    }
    # The config insists that the last layer has full attention: agree, then put the truth back.
    config = type(full)(**{**fields, "layer_types": [*kinds[:-1], "full_attention"]})
    config.layer_types = kinds
    kept = slice(layers * full.hidden_size_per_layer_input)
    slices = {
        TABLE: (slice(None), kept),
        "per_layer_model_projection.weight": (kept,),
    }
    return Cut(config, depth, slices)


@hookimpl
def zoo_load(base: Base, cut: Cut, dtype: torch.dtype) -> Torso:
    from transformers import Gemma4TextModel

    if base.shapes_only:
        return GemmaTorso(load_model(Gemma4TextModel, base, cut, dtype), base)
    prefix, config = base.prefix_of("embed_tokens.weight"), copy.deepcopy(cut.config)
    if not config.hidden_size_per_layer_input:
        return GemmaTorso(load_model(Gemma4TextModel, base, cut, dtype, prefix), base)
    # The per-layer table is half of the model and is only looked up. It stays mapped on disk; the model
    # gets the few rows that it cannot be built without.
    config.vocab_size_per_layer_input, columns = (config.pad_token_id or 0) + 1, cut.slices[TABLE][1]
    slices = {**cut.slices, TABLE: (slice(config.vocab_size_per_layer_input), columns)}
    torso = GemmaTorso(
        load_model(Gemma4TextModel, base, Cut(config, cut.full_depth, slices), dtype, prefix), base
    )
    table = base.tensor(prefix + TABLE)[:, columns]
    torso.look_up = lambda ids: table[ids]
    return torso


@hookimpl
def zoo_tower(base: Base) -> Tower | None:
    return GemmaTower(base) if GemmaTower.is_in(base) else None


@hookimpl
def zoo_readout() -> Readout:
    """A mean over the state would send every token through the late layers."""
    return Readout(query="last", order_free=True)


@hookimpl
def zoo_training() -> Training:
    return Training(targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"))
