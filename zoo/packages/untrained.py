"""A pretrained base as a model that answers with no training. It is an ordinary package in the model store."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from zoo.model.spec import Agreement, Spec, VisionSpec
from zoo.model.words import TOWER_ANSWERS
from zoo.plugins import Base, InputError
from zoo.plugins.manager import part, plugin
from zoo.registry.bases import NamedBase, Pinned
from zoo.registry.recipes import Settings
from zoo.registry.towers import NamedVision

if TYPE_CHECKING:
    from zoo.model.weights import Weights
    from zoo.plugins import Torso

SIMILARITY_SCALE = 20.0
"""What a cosine is multiplied by to give a logit. Sentence encoders are trained with this scale."""
LETTER_PARAMETERS = 700_000_000
"""A smaller language model cannot tie a letter to an option, and so spells the option out."""
POOLINGS = {"pooling_mode_cls_token": "first", "pooling_mode_lasttoken": "last"}
WAYS = {
    "separate": "the similarity of the text and each option",
    "hypotheses": "whether the text entails each option",
    "listed": "how much likelier the text makes each option as its reply",
    "lettered": "the probability of each option's letter as its reply",
}
"""What an untrained model answers by, for each layout."""


def untrained_weights(base: NamedBase) -> Weights:
    """The base with the layout, torso plugin and head that suit what it was pretrained to do."""
    pinned = base.pinned
    files = Base(pinned.source, pinned.revision, pinned.options, shapes_only=True)
    config = files.config
    architecture = "".join(config.get("architectures") or [])
    if "SequenceClassification" in architecture and any(
        str(label).lower().startswith("entail") for label in config.get("label2id") or {}
    ):
        # Until bf16 is checked, it runs in fp32, in which it answers as its publisher's pipeline does.
        weights = _weights(pinned.model_copy(update={"plugin": "entailment"}), "hypotheses", False)
        return weights.with_spec(precisions={"bf16": Agreement(rows=0, changed=0)})
    pooling = pinned.pooling or _pooling(files)
    has_decoder = config.get("is_encoder_decoder", config.get("decoder_start_token_id") is not None)
    if not pooling and has_decoder and "ConditionalGeneration" in architecture:
        return _weights(pinned.model_copy(update={"plugin": "likelihood", "options": {}}), "listed", False)
    is_causal = base.entry.shape.causal if base.entry.shape else None
    if is_causal is None:
        from zoo.hardware import choose_device
        from zoo.model.torsos import load_torso

        is_causal = load_torso(pinned, None, choose_device()).causal
    if pooling or not is_causal:
        return _weights(pinned.model_copy(update={"pooling": pooling}), "separate", is_causal)
    size = sum(parameter.numel() for parameter in _shapes(pinned).model.parameters())
    wrapped = {"plugin": "likelihood", "options": {"plugin": pinned.plugin, "options": pinned.options}}
    return _weights(
        pinned.model_copy(update=wrapped), "listed" if size < LETTER_PARAMETERS else "lettered", True
    )


def with_tower(weights: Weights, vision: NamedVision) -> Weights:
    """An untrained model with a tower, whose projector is fitted to the tower's text side."""
    from zoo.hardware import choose_device
    from zoo.model.alignment import align
    from zoo.model.images import ImageEncoder
    from zoo.model.tokens import Tokens
    from zoo.model.torsos import load_torso
    from zoo.plugins.tensors import snapshot

    if vision.eyes.tower.text is None:
        raise InputError(
            f"{vision.name} has no text side, so it needs training before it can answer; "
            f"use `zoo train --vision {vision.name}`, or a tower that has one"
        )
    spec, device, base = weights.spec, choose_device(), vision.base.pinned
    seeing = VisionSpec(
        name=vision.name,
        plugin=vision.entry.plugin,
        tower=vision.pinned,
        max_pixels=Settings().max_pixels,
        has_projector=True,
    )
    torso = load_torso(spec.base, None, device)
    encoder = ImageEncoder(seeing, base, torso, device)
    align(encoder, torso, Tokens(weights.tokenizer_json))
    prompt = spec.prompt.model_copy(update={"options": spec.prompt.options | {TOWER_ANSWERS: True}})
    return replace(weights.with_spec(vision=seeing, prompt=prompt), projector=snapshot(encoder.projector))


def _pooling(files: Base) -> str | None:
    """The pooling that a sentence-transformers checkpoint states, or None if it is no such checkpoint."""
    if not files.file(name := "1_Pooling/config.json"):
        return None
    stated = files.read_json(name)
    chosen = (pooling for key, pooling in POOLINGS.items() if stated.get(key))
    return next(chosen, {"cls": "first", "lasttoken": "last"}.get(str(stated.get("pooling_mode")), "mean"))


def _shapes(pinned: Pinned) -> Torso:
    from zoo.model.torsos import without_weights

    return without_weights(plugin(pinned.plugin), Base(pinned.source, pinned.revision, pinned.options))


def _weights(pinned: Pinned, layout: str, is_causal: bool) -> Weights:
    import torch

    from zoo.model.tokens import chat_frame
    from zoo.model.weights import Weights
    from zoo.plugins.specs import HeadSpec, PromptSpec

    torso, by_similarity = _shapes(pinned), layout == "separate"
    torso.causal = is_causal
    system, options = getattr(part("layout", layout), "system", None), dict[str, Any]()
    if system and (frame := chat_frame(torso.tokenizer, system)):
        options["chat"] = list(frame)
    pooling = pinned.pooling or "mean"
    prompt = PromptSpec(
        layout=layout,
        query=pooling,
        option=pooling,
        causal=is_causal,
        order_free=False,
        window=torso.window,
        start_ids=torso.start_ids,
        end_ids=torso.end_ids,
        chat=chat_frame(torso.tokenizer) if is_causal and not by_similarity else None,
        prefix=pinned.prefix,
        options=options,
    )
    head = HeadSpec(
        kind="prototype" if by_similarity else "direct",
        width=torso.width,
        dim=1 + (pinned.plugin == "likelihood"),
    )
    tensors = dict(part("head", head.kind)(head).state_dict())
    if by_similarity:
        tensors["log_scale"] = torch.tensor(math.log(SIMILARITY_SCALE))
    spec = Spec(
        base=pinned,
        layers=len(torso.layers),
        final_norm=True,
        method="head",
        untrained=True,
        prompt=prompt,
        head=head,
    )
    return Weights(spec, torso.tokenizer.backend_tokenizer.to_str(), part("method", "head")({}), tensors)
