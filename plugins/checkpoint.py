"""A base's files, and strict loading from them."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.plugins.errors import InputError, ZooError, first_line
from zoo.plugins.hub import reaching_hub, status_of

if TYPE_CHECKING:
    import torch

COMMIT = re.compile(r"[0-9a-f]{40}")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ROUNDING_OPTIONS = ("round_weights_to", "round_scales_to")
"""Options of a base that name a dtype. A model that was trained on a base loaded in it needs the same values."""
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
PLACEHOLDER_PIECES = 2
"""With no vocabulary file, transformers builds a tokenizer of its special tokens and up to this many others."""


@dataclass(frozen=True)
class Base:
    """A base is a pretrained checkpoint, in a folder or on the Hub. Each file is fetched when first asked for."""

    source: str
    revision: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    shapes_only: bool = False
    """True in a dry run: `load_model` then builds on the meta device and reads no weight."""

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    def file(self, name: str) -> Path | None:
        """Return the path of one of the checkpoint's files, or None if it has no such file."""
        if self.is_local:
            if not Path(self.source).is_dir():
                raise InputError(f"the base's folder {self.source} is missing")
            path = Path(self.source, name)
            return path if path.is_file() else None

        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download

        with reaching_hub(self.source, self.revision):
            # `hf_hub_download` notes which files a commit lacks, but never reads its notes, even offline.
            is_noted_absent = self._cached(name) is _CACHED_NO_EXIST
            if is_noted_absent and COMMIT.fullmatch(self.revision or ""):
                return None
            try:
                return Path(hf_hub_download(self.source, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # A mirror's 404 has no error code of the Hub's.
                if is_noted_absent or (status_of(error) == 404 and name != "config.json"):
                    return None
                raise

    def _cached(self, name: str) -> Any:
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.source, name, revision=self.revision)

    @property
    def has_weights_here(self) -> bool:
        """Whether it is a folder, or its weights, with every shard, are in the Hub's cache. It asks no server."""
        if self.is_local:
            return True
        path = next((found for found in map(self._cached, WEIGHT_FILES) if isinstance(found, str)), None)
        if path is None or not path.endswith(".json"):
            return path is not None
        shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
        return all(isinstance(self._cached(shard), str) for shard in shards)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        if path is None:
            raise InputError(f"{self.source} has no {name}")
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`, as plain data. A PEFT adapter is refused here, since every use starts with this."""
        path = self.file("config.json")
        if path.with_name(ADAPTER_CONFIG).is_file() if path else self.file(ADAPTER_CONFIG):
            adapted = self.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or "another model"
            is_beside = path and any(path.with_name(name).is_file() for name in WEIGHT_FILES)
            without = "move the adapter_* files out" if is_beside else "name that model as the base"
            raise InputError(
                f"{self.source} holds a PEFT adapter for {adapted}, {'beside' if is_beside else 'and not'} a "
                "whole model. To train on top of the adapter, load it with peft, and save `merge_and_unload()` "
                f"and the tokenizer to a new folder. To train without it, {without}"
            )
        return self.read_json("config.json")

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, checked to have a vocabulary that fits the model. No weight is read."""
        from transformers import AutoTokenizer

        rows = (self.config.get("text_config") or self.config).get("vocab_size")
        if not any(map(self.file, TOKENIZER_FILES)):
            raise InputError(
                f"{self.source} has no tokenizer files; copy in those of the model that it came from"
            )
        try:
            with (
                quiet_transformers(),
                nullcontext() if self.is_local else reaching_hub(self.source, self.revision),
            ):
                tokenizer = AutoTokenizer.from_pretrained(
                    self.source, revision=self.revision, trust_remote_code=False
                )
            backend = tokenizer.backend_tokenizer
        except Exception as error:  # tokenizers raises the bare class
            cause = error.__cause__ if isinstance(error, ZooError) else error
            if cause is not error and not isinstance(cause, ValueError | ImportError):
                raise
            raise InputError(
                f"{self.source}: its tokenizer files cannot be read ({first_line(cause)}). Copy in the model's "
                "tokenizer.json. If it has only a SentencePiece or tiktoken `.model` file, run: "
                "pip install sentencepiece protobuf tiktoken"
            ) from cause
        if backend.get_vocab_size() - len(backend.get_added_tokens_decoder()) <= PLACEHOLDER_PIECES:
            raise InputError(
                f"{self.source} has a tokenizer with no vocabulary, so every word would be unknown; "
                "copy in the tokenizer.json of the model that it came from"
            )
        if rows and (pieces := backend.get_vocab_size(with_added_tokens=False)) > rows:
            raise InputError(
                f"{self.source} has a tokenizer of {pieces:,} tokens and a model of {rows:,}; "
                "copy in the tokenizer files of the model that it came from"
            )
        return tokenizer

    @cached_property
    def weights(self) -> list[Path]:
        """The weight files, all in one folder."""
        # A cache that another tool filled has no note that a sharded checkpoint lacks the single file.
        is_sharded = not self.is_local and isinstance(self._cached(WEIGHT_FILES[1]), str)
        for name in WEIGHT_FILES[is_sharded:]:
            if (path := self.file(name)) is None:
                continue
            if path.suffix != ".json":
                return [path]
            shards = {shard: self.file(shard) for shard in self.read_json(name)["weight_map"].values()}
            if missing := [shard for shard, found in shards.items() if found is None]:
                raise InputError(f"{self.source} lacks the weight file {missing[0]}")
            return sorted(found for found in shards.values() if found)
        raise InputError(f"{self.source} has no weights (looked for {', '.join(WEIGHT_FILES)})")

    @property
    def stored_bytes(self) -> int:
        """The size of the weight files."""
        return sum(path.stat().st_size for path in self.weights)

    def tensor_names(self) -> dict[str, Path]:
        """Return the safetensors file that holds each tensor, by the tensor's name."""
        from safetensors import safe_open

        names = {}
        for path in self.weights:
            with safe_open(path, "pt") as tensors:
                names.update(dict.fromkeys(tensors.keys(), path))
        return names

    def prefix_of(self, ending: str) -> str:
        """Return what stands before `ending` in the name of a stored tensor."""
        prefix = find_prefix(self.tensor_names(), [ending])
        if prefix is None:
            raise InputError(f"{self.source} has no tensor whose name ends in {ending}")
        return prefix

    def tensor(self, name: str) -> torch.Tensor:
        from safetensors import safe_open

        with safe_open(self.tensor_names()[name], "pt") as tensors:
            return self.rounded(tensors.get_tensor(name))

    def rounded(self, tensor: torch.Tensor, option: str = "round_weights_to") -> torch.Tensor:
        """Return the tensor, in its dtype, with the values that it has in the dtype that the option names."""
        import torch

        if option not in self.options or not tensor.is_floating_point():
            return tensor
        return tensor.to(getattr(torch, self.options[option])).to(tensor.dtype)


def find_prefix(stored: Collection[str], keys: Sequence[str]) -> str | None:
    """Return the shortest prefix under which a checkpoint stores all of a model's `keys`, or None."""
    prefixes = sorted((name.removesuffix(keys[0]) for name in stored if name.endswith(keys[0])), key=len)
    return next((prefix for prefix in prefixes if all(prefix + key in stored for key in keys)), None)


@dataclass
class Cut:
    """A cut describes the first layers of a base, so that the rest need not be read."""

    config: Any
    """A transformers config that builds only the kept layers."""
    full_depth: int
    slices: dict[str, tuple[slice, ...]] = field(default_factory=dict)
    """For a tensor that holds all the layers' values: the part to read."""


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the report of unused tensors: a cut torso always has some, and we check the missing ones."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def config_classes() -> Any:
    """transformers' config class for each model type.

    If flash-linear-attention is installed, loading Qwen3.5 imports it, and it puts classes of its own in the place
    of transformers' for Mamba and others. Those read other keys and need a GPU, so they are taken out again.
    """
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

    for model_type in CONFIG_MAPPING._extra_content.keys() & CONFIG_MAPPING_NAMES:
        if CONFIG_MAPPING._extra_content[model_type].__module__.startswith("fla."):
            del CONFIG_MAPPING._extra_content[model_type]
    return CONFIG_MAPPING


def read_config(base: Base) -> Any:
    """Return the transformers config of a base. Code that ships with a checkpoint is never run."""
    model_type, classes = base.config.get("model_type"), config_classes()
    if model_type not in classes:
        raise InputError(
            f"{base.source}: transformers has no model type {model_type!r}, and remote code is never run; "
            "write a plugin with `zoo_truncate` and `zoo_load` hooks for it"
        )
    with quiet_transformers():
        return classes[model_type].from_json_file(base.file("config.json"))


def load_model(model_class: Any, base: Base, cut: Cut, dtype: torch.dtype, prefix: str | None = None) -> Any:
    """Build `model_class` from the cut, with no pooler, and fill it, refusing to leave any weight random.

    With a `prefix`, tensors are looked up as that prefix plus the model's own name for them.
    """
    import torch
    from safetensors import SafetensorError

    has_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    options = {"add_pooling_layer": False} if has_pooler else {}
    with quiet_transformers():
        if base.shapes_only or prefix is not None or cut.slices:
            with torch.device("meta"):
                empty = model_class(cut.config, **options)
            if base.shapes_only:
                return empty
        try:
            state = None
            if prefix is not None or cut.slices:
                state = _read_tensors(base, list(empty.state_dict()), prefix or "", cut.slices, dtype)
            model, report = model_class.from_pretrained(
                base.weights[0].parent if state is None else None,
                state_dict=state,
                config=cut.config,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused below
                **options,
            )
        except SafetensorError as error:
            raise InputError(f"{base.source}: a weight file is damaged: {error}") from error
    unfilled = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if unfilled:
        raise InputError(
            f"{base.source}: {len(unfilled)} weights of {model_class.__name__} are missing or of another "
            f"shape, and would stay random (first: {unfilled[0]}); fix the checkpoint or the `zoo_load` hook"
        )
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = base.rounded(tensor.data)
    for name, scale in model.named_buffers():
        if name.endswith("embed_scale"):  # a constant, which transformers builds in the dtype of the weights
            scale.data = base.rounded(scale.data, "round_scales_to")
    return model.eval().requires_grad_(False)


def _read_tensors(
    base: Base, keys: list[str], prefix: str, slices: dict[str, tuple[slice, ...]], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    from safetensors import safe_open

    wanted = {prefix + key: key for key in keys}
    state = {}
    for path in base.weights:
        with safe_open(path, "pt") as tensors:
            for name in wanted.keys() & set(tensors.keys()):
                key = wanted[name]
                tensor = tensors.get_slice(name)[slices[key]] if key in slices else tensors.get_tensor(name)
                state[key] = tensor.to(dtype).contiguous() if tensor.is_floating_point() else tensor
    return state
