"""Writing a model's base out as a checkpoint of its own, in the publisher's layout, without the cut layers."""

import copy
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from zoo.files import write_json
from zoo.model.adapter import Adapter, is_transposed
from zoo.model.tensors import Tensors
from zoo.model.weights import Weights
from zoo.plugins import Base, Cut, InputError, Torso
from zoo.plugins.manager import plugin
from zoo.registry.bases import folder_digest

SIDE_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
SIDE_FILES_OF_TOWERS = ("preprocessor_config.json", "processor_config.json")


def merged(weights: Weights, folder: Path) -> Weights:
    """The same model on a dense copy of its base, in `folder`, that already holds the adapter's update."""
    return replace(with_own_base(weights, folder, weights.adapter), adapter=None).with_spec(merged=True)


def with_own_base(weights: Weights, folder: Path, update: Adapter | None = None) -> Weights:
    """The same model on a copy of its base in `folder`."""
    pinned = weights.spec.base
    reader, files = plugin(pinned.plugin), pinned.files()
    cut = reader.call("truncate", base=files, layers=weights.spec.layers)
    torso = reader.call("load", base=replace(files, shapes_only=True), cut=cut, dtype=torch.float32)
    prefix = files.prefix_of(next(iter(torso.model.state_dict())))
    tensors = _kept_tensors(files, torso, cut, prefix)
    for name, module in update.modules(torso.model).items() if update else ():
        key = f"{prefix}{name}.weight"
        if update is None or key not in tensors:
            raise InputError(
                f"{pinned.name} stores {name} under another name, so the update cannot be merged"
            )
        tensors[key] = tensors[key].float() + (
            update.update(name).T if is_transposed(module) else update.update(name)
        )

    whole = reader.call("truncate", base=files, layers=None)
    write_json(folder / "config.json", _cut_config(files, whole, cut))
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    for name in (*SIDE_FILES, *SIDE_FILES_OF_TOWERS):
        if path := files.file(name):
            shutil.copyfile(path, folder / name)
    own = {"source": str(folder), "revision": None, "sha256": folder_digest(folder)}
    return weights.with_spec(base=pinned.model_copy(update=own))


def _kept_tensors(files: Base, torso: Torso, cut: Cut, prefix: str) -> Tensors:
    in_layer, tensors = re.compile(rf"{re.escape(prefix + torso.layers_path)}\.(\d+)\."), {}
    for name, path in files.tensor_names().items():
        if (layer := in_layer.match(name)) and int(layer[1]) >= len(torso.layers):
            continue
        with safe_open(path, "pt") as stored:
            part = cut.slices.get(name.removeprefix(prefix))
            tensors[name] = stored.get_slice(name)[part] if part else stored.get_tensor(name)
    return tensors


def _cut_config(files: Base, whole: Cut, cut: Cut) -> dict[str, Any]:
    """The publisher's config, with only the keys that the cut changes."""
    config, before = copy.deepcopy(files.config), whole.config.to_dict()
    changed = {key: value for key, value in cut.config.to_dict().items() if value != before.get(key)}
    config.get("text_config", config).update(changed)
    return config
