"""Averaging models into a soup."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from zoo.files import digest_of
from zoo.model.adapter import Adapter
from zoo.model.tensors import Tensors
from zoo.model.weights import Weights
from zoo.plugins.errors import InputError

HeadChoice = Literal["auto", "average", "stack"]


def average(members: Sequence[Weights], names: Sequence[str], head: HeadChoice = "auto") -> Weights:
    """The mean of the members' updates, exactly, under their averaged or stacked head. Temperatures reset."""
    if len(members) < 2:
        raise InputError("a soup needs at least two models")
    first = members[0]
    for member, name in zip(members, names, strict=True):
        if member.adapter is None:
            raise InputError(f"{name} is merged into its base; make the soup from models that have adapters")
        for trait, value in _traits(member).items():
            if value != _traits(first)[trait]:
                raise InputError(f"{name} and {names[0]} do not belong in one soup: they differ in {trait}")
    one_start = first.spec.start is not None and all(
        (member.spec.start, member.spec.head) == (first.spec.start, first.spec.head) for member in members
    )
    if head == "stack" or (head == "auto" and not one_start and first.spec.head.kind == "pointer"):
        if first.spec.head.kind != "pointer":
            raise InputError("only pointer heads can be stacked")
        tensors = _stacked_head([member.head for member in members])
        changes = {"head": first.spec.head.model_copy(update={"dim": len(tensors["q.bias"])}), "start": None}
    elif one_start:
        tensors, changes = _mean([member.head for member in members]), {}
    else:
        raise InputError(
            "these heads grew from different first weights, so their mean is noise; share an `init_seed`"
        )
    adapter = _stacked_adapter([member.adapter for member in members if member.adapter])
    same_questions = all(member.spec.questions == first.spec.questions for member in members)
    projectors = [member.projector for member in members if member.projector]
    if projectors and not one_start:
        raise InputError("these projectors grew from different first weights, so their mean is noise")
    return Weights(
        first.spec, first.tokenizer_json, adapter, tensors, _mean(projectors) if projectors else None
    ).with_spec(
        **changes,
        temperatures={},
        image_temperatures={},
        thresholds={},
        questions=first.spec.questions if same_questions else {},
        table=first.spec.table if same_questions else None,
    )


def _mean(members: Sequence[Tensors]) -> Tensors:
    return {key: torch.stack([member[key] for member in members]).mean(dim=0) for key in members[0]}


def _traits(weights: Weights) -> dict[str, Any]:
    spec = weights.spec
    return {
        "their base": spec.base.sha256 or (spec.base.source, spec.base.revision),
        "their plugin": (spec.base.plugin, spec.base.options),
        "depth": spec.layers,
        **{f"their prompt's {key}": value for key, value in spec.prompt},
        "their vision adapter": spec.vision,
        "the final norm": spec.final_norm,
        "the kind of head": spec.head.kind,
        "their tokenizer": digest_of(weights.tokenizer_json),
        "their LoRA targets": sorted(weights.adapter.factors if weights.adapter else ()),
    }


def _stacked_adapter(adapters: Sequence[Adapter]) -> Adapter:
    """Factors side by side multiply out to the sum of the updates; each B carries its member's share."""
    rank, scale = sum(adapter.rank for adapter in adapters), adapters[0].alpha / adapters[0].rank
    shares = [adapter.alpha / adapter.rank / scale / len(adapters) for adapter in adapters]
    factors = {
        name: (
            torch.cat([adapter.factors[name][0] for adapter in adapters]),
            torch.cat([a.factors[name][1] * share for a, share in zip(adapters, shares, strict=True)], dim=1),
        )
        for name in adapters[0].factors
    }
    return Adapter(factors, scale * rank)


def _stacked_head(heads: Sequence[Tensors]) -> Tensors:
    """One wide head whose logit is the mean of theirs. Each norm's scale and shift move into q and k."""
    width = sum(len(head["q.bias"]) for head in heads)
    stacked = {"norm.weight": torch.ones_like(heads[0]["norm.weight"])}
    stacked["norm.bias"] = torch.zeros_like(stacked["norm.weight"])
    for side in "qk":
        weights, biases = [], []
        for head in heads:
            share = (width / len(head["q.bias"])) ** 0.5 / len(heads) if side == "k" else 1.0
            weights.append(share * head[f"{side}.weight"] * head["norm.weight"])
            biases.append(share * (head[f"{side}.bias"] + head[f"{side}.weight"] @ head["norm.bias"]))
        stacked[f"{side}.weight"], stacked[f"{side}.bias"] = torch.cat(weights), torch.cat(biases)
    return stacked
