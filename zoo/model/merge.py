"""Writing a model's base out as a checkpoint of its own, in the publisher's layout, without the cut layers."""

import copy
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from zoo.files import write_json
from zoo.model.weights import Weights
from zoo.plugins import Base, CheckError, Cut, InputError, Torso
from zoo.plugins.checkpoint import find_prefix
from zoo.plugins.manager import plugin
from zoo.plugins.method import Method
from zoo.plugins.tensors import Tensors
from zoo.registry.bases import Pinned, folder_digest

SIDE_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
"""Answering needs none of them: a package has its own tokenizer."""
SIDE_FILES_OF_TOWERS = ("preprocessor_config.json", "processor_config.json")
TEXT_SIDE = ("text_model.", "text.")
"""Of a tower that was trained beside a text encoder."""


def merged(weights: Weights, folder: Path) -> Weights:
    """The same model on a dense copy of its base, in `folder`, that already holds the adapter's update."""
    return replace(with_own_base(weights, folder, weights.adapter), adapter=None).with_spec(merged=True)


def with_own_base(weights: Weights, folder: Path, adapter: Method | None = None) -> Weights:
    """The same model on a copy of its base in `folder`."""
    pinned = weights.spec.base
    reader, files = plugin(pinned.plugin), pinned.files()
    cut = reader.call("truncate", base=files, layers=weights.spec.layers)
    torso = reader.call("load", base=replace(files, shapes_only=True), cut=cut, dtype=torch.float32)
    stored = _stored_tensors(files)
    prefix = find_prefix(stored, list(torso.model.state_dict())[:1]) or ""
    has_own_tower = weights.spec.vision is not None and weights.spec.vision.tower is None
    tensors = {
        name: files.rounded(stored[name][cut.slices.get(name.removeprefix(prefix), ...)])
        for name in _kept_names(list(stored), torso, prefix, has_own_tower)
    }

    def original(name: str) -> torch.Tensor:
        if prefix + name not in tensors:
            raise InputError(
                f"{pinned.name} stores {name} under another name, so the update cannot be merged"
            )
        return tensors[prefix + name]

    for name, value in adapter.updated(torso.model, original) if adapter else ():
        if value.shape != original(name).shape:
            raise InputError(f"{pinned.name} stores {name} in another shape, so the update cannot be merged")
        tensors[prefix + name] = value

    whole = reader.call("truncate", base=files, layers=None)
    write_json(folder / "config.json", _cut_config(files, whole, cut))
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    for name in SIDE_FILES:
        with suppress(InputError):  # offline, an absent file cannot be told from an unreachable one
            _copy(files, name, folder)
    for name in SIDE_FILES_OF_TOWERS if has_own_tower else ():
        if _copy(files, name, folder):
            break
    # The copy is rounded already, and an update that it holds must not be.
    options = {name: value for name, value in pinned.options.items() if name != "round_weights_to"}
    return weights.with_spec(base=_copied(pinned, folder).model_copy(update={"options": options}))


def with_own_tower(weights: Weights, folder: Path) -> Weights:
    """The same model on a copy, in `folder`, of the files that its grafted tower reads."""
    vision = weights.spec.vision
    assert vision and vision.tower, "only a graft has a tower of its own"
    files = vision.tower.files()
    watched = _Watched(files.source, files.revision, files.options)
    expected, has_text = _test_features(vision.plugin, watched)
    unused = () if has_text else TEXT_SIDE
    folder.mkdir()
    for name, path in watched.read.items():
        if name.endswith("model.safetensors"):
            kept = {key: value for key, value in load_file(path).items() if not key.startswith(unused)}
            save_file(kept, folder / name, {"format": "pt"})
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    tower = _copied(vision.tower, folder)
    if not torch.allclose(_test_features(vision.plugin, tower.files())[0], expected, atol=1e-4):
        raise CheckError(f"the copy of {tower.name} does not give the features that the original gives")
    return weights.with_spec(vision=vision.model_copy(update={"tower": tower}))


@dataclass(frozen=True)
class _Watched(Base):
    read: dict[str, Path] = field(default_factory=dict)

    def file(self, name: str) -> Path | None:
        if path := super().file(name):
            self.read[name] = path
        return path


def _test_features(adapter: str, files: Base) -> tuple[torch.Tensor, bool]:
    """A tower's features of one image, with its vector of a phrase if it has a text side; and whether it has."""
    from PIL import Image

    tower = plugin(adapter).ask("eyes", tower=files, own=None).tower
    with torch.no_grad():
        values = tower.features([Image.radial_gradient("L").convert("RGB")], "cpu", torch.float32)[0].values
    if not tower.text:
        return values, False
    return torch.cat([values, torch.from_numpy(tower.text.vectors(["a photo"], "cpu", torch.float32))]), True


def _copy(files: Base, name: str, folder: Path) -> bool:
    if path := files.file(name):
        shutil.copyfile(path, folder / name)
    return path is not None


def _copied(pinned: Pinned, folder: Path) -> Pinned:
    return pinned.model_copy(
        update={"source": str(folder), "revision": None, "sha256": folder_digest(folder)}
    )


def _stored_tensors(files: Base) -> Tensors:
    """Mapped, not read: the cut layers cost no memory."""
    stored: Tensors = {}
    for path in files.weights:
        if path.suffix == ".safetensors":
            stored |= load_file(path)
        else:  # tied tensors share memory there, which safetensors refuses
            stored |= {k: v.clone() for k, v in torch.load(path, "cpu", weights_only=True).items()}
    return stored


def _kept_names(names: list[str], torso: Torso, prefix: str, has_own_tower: bool) -> list[str]:
    """The torso's own tensors; or, if they cannot be told from the rest that is needed, all but the cut layers."""
    needed = {prefix + name for name, _ in torso.model.named_parameters()}
    if not has_own_tower and needed <= set(names):
        kept = {prefix + name for name in torso.model.state_dict()}
        return [name for name in names if name in kept]
    in_layer = re.compile(rf"{re.escape(prefix + torso.layers_path)}\.(\d+)\.")
    return [name for name in names if not (n := in_layer.match(name)) or int(n[1]) < len(torso.layers)]


def _cut_config(files: Base, whole: Cut, cut: Cut) -> dict[str, Any]:
    """The publisher's config, with only the keys that the cut changes."""
    stated = (
        files.config if files.file("config.json") else {}
    )  # a plugin's options may describe the base instead
    config, before = copy.deepcopy(stated), whole.config.to_dict()
    changed = {key: value for key, value in cut.config.to_dict().items() if value != before.get(key)}
    config.get("text_config", config).update(changed)
    config.pop("_name_or_path", None)  # a folder on the machine that saved it
    return config
