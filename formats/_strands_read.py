"""From a Strands Decider checkpoint to plain data."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import load

from zoo.formats._strands_schema import (
    GRAFT_PIXELS,
    LONG_SIDE,
    PROMPT,
    AdapterConfig,
    Config,
    Kind,
    Options,
    ProjectorConfig,
    Provenance,
    existing,
    parsed,
    sha256,
)
from zoo.plugins import Base, Images, InputError, Lora, Portable
from zoo.plugins.checkpoint import ROUNDING_OPTIONS, quiet_transformers
from zoo.plugins.errors import DamageError

SUM_LINE = re.compile(r"^([0-9a-f]{64}) [ *](?:\./)?(.+?)\r?$", re.MULTILINE)
ADAPTER = "lora/adapter_model.safetensors"
BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def check_sums(folder: Path, sums: str, used: Sequence[str]) -> None:
    """Check the hashes of the files that are read. Others, such as the card, may have been edited since."""
    if (folder / sums).is_file():
        for digest, name in SUM_LINE.findall((folder / sums).read_text(encoding="utf-8", errors="replace")):
            if name in used and sha256(existing(folder / name)) != digest:
                raise DamageError(f"{folder / name} is damaged: its SHA-256 is not the one in {sums}")


def read(folder: Path, config_file: Path, options: dict[str, Any]) -> Portable:
    config, given = parsed(Config, config_file), parsed(Options, options)
    if config.full_weight_targets:
        raise InputError(f"{config_file}: full_weight_targets is set, and only LoRA checkpoints can be read")
    head_file = _head_file(folder)
    head = _tensors(head_file)
    tokenizer_json, start_ids = _tokenizer(folder, config.force_bos)
    return Portable(
        base=Base(config.base_model, _revision(folder, config) or given.base_revision, _rounding(config)),
        tokenizer_json=tokenizer_json,
        prompt={**PROMPT, "window": config.max_length, "start_ids": start_ids, "end_ids": []},
        head=_head_shape(config, head, head_file),
        head_tensors=head,
        lora=_lora(folder, config) if config.use_lora else None,
        images=_images(folder, given),
        ordinal_smoothing=config.ordinal_smoothing,
        temperatures={k: config.temperature_by_kind.get(k, config.temperature) for k in get_args(Kind)},
        image_temperatures={str(kind): value for kind, value in config.image_temperature_by_kind.items()},
        origins={"head": head_file.name, "lora": ADAPTER},
    )


def _rounding(config: Config) -> dict[str, Any]:
    """Return the base's options. Loading in a narrow dtype rounded the values that the adapter was trained on."""
    dtype = getattr(torch, config.torch_dtype)
    return dict.fromkeys(ROUNDING_OPTIONS, str(dtype).removeprefix("torch.")) if dtype.itemsize < 4 else {}


def _revision(folder: Path, config: Config) -> str | None:
    stated, path = config.base_revision or config.base_model_revision, folder / "provenance.json"
    if stated or not path.is_file():
        return stated
    provenance = parsed(Provenance, path)
    return provenance.base_model_revision if provenance.base_model == config.base_model else None


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    existing(path)
    try:
        is_pickle = path.suffix == ".pt"
        tensors = torch.load(path, "cpu", weights_only=True) if is_pickle else load(path.read_bytes())
    except Exception as error:  # a damaged pickle raises nearly anything
        raise DamageError(f"{path} is damaged, or holds more than tensors ({type(error).__name__})") from None
    if not isinstance(tensors, dict) or not all(isinstance(v, torch.Tensor) for v in tensors.values()):
        raise DamageError(f"{path} holds something other than named tensors")
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DamageError(f"{path}: the tensor {name} holds NaN or infinity")
    return {name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}


def _head_file(folder: Path) -> Path:
    safe, pickled = folder / "head.safetensors", folder / "slot_head.pt"
    if safe.is_file() and pickled.is_file():
        raise InputError(f"{folder} holds both {safe.name} and {pickled.name}; remove the stale one")
    return pickled if pickled.is_file() else safe


def _head_shape(config: Config, tensors: dict[str, torch.Tensor], path: Path) -> dict[str, Any]:
    """Return the head's spec. A pointer's size comes from its tensors, because a soup may have stacked several."""

    def size(name: str) -> int:
        if name not in tensors:
            raise DamageError(f"{path}: the tensor {name} of a {config.head_type} head is missing")
        return tensors[name].numel()

    shape = {"kind": config.head_type, "width": size("norm.weight")}
    if config.head_type == "pointer":
        return {**shape, "dim": size("q.bias")}
    return {**shape, "dim": config.num_slots, "hidden": config.head_hidden or None}


def _lora(folder: Path, config: Config) -> Lora:
    """Read the adapter. Its own config gives the rank and alpha, which covers both ways of making a soup."""
    path = folder / "lora" / "adapter_config.json"
    stated = parsed(AdapterConfig, path)
    if stated.rank_pattern or stated.alpha_pattern:
        raise InputError(f"{path}: the rank or alpha differs by module, which is not supported")
    if str(stated.init_lora_weights).lower().startswith(BASE_CHANGING_STARTS):
        raise InputError(
            f"{path}: init_lora_weights {stated.init_lora_weights!r} changes the base's own weights; "
            "convert the adapter to plain LoRA with PEFT"
        )
    # An adapter from image training names the same decoder from the multimodal model around it.
    stored = _tensors(folder / ADAPTER)
    tensors = {name.replace(".language_model.", ".", 1): value for name, value in stored.items()}
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or tensor.shape[".lora_B." in name] != stated.r:
            raise DamageError(f"{folder / ADAPTER}: {name} is not a LoRA factor of rank {stated.r}")
    targets = config.lora_targets if isinstance(stated.target_modules, str) else stated.target_modules
    return Lora(tensors, stated.lora_alpha * (stated.r**0.5 if stated.use_rslora else 1), targets)


def _tokenizer(folder: Path, force_bos: bool) -> tuple[str, list[int]]:
    """Return the tokenizer as transformers builds it, which can differ from its file, and the ids that it adds."""
    from transformers import AutoTokenizer

    path = existing(folder / "tokenizer.json")
    try:
        with quiet_transformers():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the bare class
        raise DamageError(f"{path} or its config cannot be read: {str(error).splitlines()[0]}") from None
    encoded = tokenizer("a", return_special_tokens_mask=True)
    added = encoded["special_tokens_mask"]
    if added[-1]:
        raise InputError(f"{path} adds a token after the state, which is not supported")
    start_ids, bos = encoded["input_ids"][: added.index(0)], tokenizer.bos_token_id
    if force_bos and bos is not None and start_ids[:1] != [bos]:
        start_ids = [bos]
    return tokenizer.backend_tokenizer.to_str(), start_ids


def _images(folder: Path, given: Options) -> Images:
    path = folder / "projector_config.json"
    if (given.max_pixels, given.max_side) != (None, None):
        pixels, side = given.max_pixels or None, given.max_side or None
    else:
        pixels, side = (GRAFT_PIXELS, None) if path.is_file() else (None, LONG_SIDE)
    if not path.is_file():
        return Images("native", max_pixels=pixels, max_side=side)
    graft = parsed(ProjectorConfig, path)
    shape = {"size": graft.image_size, "patch": graft.patch_size, "width": graft.vision_hidden}
    tower = Base(
        graft.encoder, graft.encoder_revision, {**shape, "unshuffle": graft.unshuffle, "words": False}
    )
    return Images("graft", tower, _tensors(folder / "projector.safetensors"), pixels, side)
