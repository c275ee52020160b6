"""Finding a model by name, path, URL or Hub id, and loading it."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.data.splits import SeenRows
from zoo.files import file_digest, is_file
from zoo.model.spec import MANIFEST, read_spec
from zoo.model.stored import StoredModel
from zoo.packages.archive import unpack
from zoo.packages.download import download
from zoo.packages.foreign import converted, from_base, from_base_and_tower, is_bare_base
from zoo.packages.hub import fetch_from_hub, hub_repository
from zoo.packages.model_store import (
    RECORD,
    by_digest,
    check_name_is_free,
    packages_folder,
    read_seen,
    reference,
)
from zoo.packages.sums import check_sums
from zoo.packages.untrained import WAYS
from zoo.plugins.errors import DamageError, InputError
from zoo.plugins.hub import reaching_hub
from zoo.progress import warn_once
from zoo.registry import Registry, read_registry
from zoo.registry.bases import NamedBase
from zoo.registry.fields import ref_kind
from zoo.registry.schema import BaseEntry, CandidateEntry
from zoo.registry.towers import NamedVision
from zoo.urls import is_url, shown

if TYPE_CHECKING:
    from zoo.inference.decider import Decider
    from zoo.model.weights import Weights
    from zoo.plugins import Device

PARTS = (
    RECORD,
    "probes.json",
    "tokenizer.json",
    "graph.json",
    "[!.]*.onnx",
    "[!.]*.onnx.data",
    "vision/[!.]*",
    "adapter/adapter_config.json",
    "[!.]*.safetensors",
    "[!.]*/[!.]*.safetensors",
)
"""Patterns for the files that loading may read, none of which may be left out of the sums."""
MARKERS = ["*.json", "*.pkl", "*head.pt"]
"""Patterns for the small files that tell a package in a Hub repository from a bare base."""


@dataclass(frozen=True)
class Package:
    """A package whose files match their sums."""

    name: str
    folder: Path
    digest: str

    @property
    def reference(self) -> str:
        return reference(self.name, self.digest)

    @cached_property
    def stored(self) -> StoredModel:
        return StoredModel(self.name, self.folder)

    @property
    def weights(self) -> Weights:
        return self.stored.weights

    @property
    def own_runtime(self) -> str:
        """The runtime that reads the package's own files, and nothing that was compiled from them."""
        return "auto" if self.stored.is_export else "torch"

    @property
    def record(self) -> dict[str, Any]:
        """How it was made, and its scores."""
        return json.loads((self.folder / RECORD).read_bytes())

    @property
    def seen_rows(self) -> SeenRows:
        seen = read_seen(self.digest)
        return replace(seen, is_complete=True) if read_spec(self.folder).is_uncalibrated else seen

    @property
    def seen(self) -> set[str]:
        """The overlap keys of all the rows that are known to have shaped it."""
        return self.seen_rows.keys

    def exact_precision(self, device: str | None = None) -> str:
        """The precision in which its probes are best replayed: fp32, unless the model is too large for it."""
        if self.stored.is_export:
            return "fp32"
        from zoo.hardware import choose_device
        from zoo.model.precision import most_exact

        return most_exact(self.weights.spec, choose_device(device)).dtype

    def warn_if_uncalibrated(self) -> None:
        if (spec := self.stored.spec).is_uncalibrated:
            warn_once(
                f"{self.name} is untrained and uncalibrated: it answers by {WAYS[spec.prompt.layout]}, and flags "
                "every answer for review. `zoo calibrate` gives it temperatures and thresholds."
            )

    def device(self, name: str | None = None, precision: str = "auto", runtime: str = "auto") -> Device:
        """The device to load the model on. torch is imported only if the model will run in it."""
        from zoo.inference.runtimes import answering_device

        return answering_device(self.stored, self.digest, name, precision, runtime)

    def decider(self, device: str | None = None, precision: str = "auto", runtime: str = "auto") -> Decider:
        """Load the model, ready to answer."""
        from zoo.inference.decider import Decider

        self.warn_if_uncalibrated()
        chosen = self.device(device, precision, runtime)
        return Decider(self.stored, chosen, self.name, runtime=runtime, digest=self.digest)


def find_model(model: str | Path, registry: Registry | None = None) -> Package:
    """`model` is a registry name, `name@digest`, a folder, archive, URL or Hub id, in any known format.

    A base stands for the model that it is with no training. A model's name hides a base's. `BASE+VISION`
    stands for that model with a tower.
    """
    text = str(model)
    is_package_path = (isinstance(model, Path) or "/" in text) and is_file(Path(text, MANIFEST))
    registry = registry or (Registry() if is_package_path else read_registry())  # no name has a slash
    name, _, prefix = text.rpartition("@")
    kind = ref_kind(model, registry.candidates)
    if kind == "name":
        entry = registry.candidates[text]
        name, folder = text, _fetch(entry, registry)
    elif isinstance(model, str) and text in registry.bases and not Path(text, MANIFEST).is_file():
        name, entry, folder = text, CandidateEntry(source=text), from_base(NamedBase.find(text, registry))
    elif "+" in text and text.rpartition("+")[2] in registry.vision and not Path(text).exists():
        name, entry, folder = Path(text).name, CandidateEntry(source=text), _with_tower(text, registry)
    elif kind == "unknown":
        bases = {("candidates", name): registry.origins["bases", name] for name in registry.bases}
        raise replace(registry, origins=registry.origins | bases).unknown("candidates", text)
    elif kind == "digest":
        entry, folder = CandidateEntry(source=text, digest=prefix), by_digest(prefix)
    else:
        entry = CandidateEntry(source=text)
        name, folder = _name_of(text), _fetch(entry, registry)
    if not (folder / MANIFEST).is_file():
        folder = converted(folder, entry, registry)
    elif entry.options:
        raise InputError(
            f"{name}: `options` apply only to other formats; this package says all that it needs"
        )
    readable = {path for pattern in PARTS for path in folder.glob(pattern)}
    digest = check_sums(folder, [MANIFEST, *sorted(path.relative_to(folder).as_posix() for path in readable)])
    package = Package(name, folder, digest)
    package.stored.spec  # noqa: B018 (a newer format is refused as such, whatever files it has)
    if not (folder / RECORD).is_file():
        raise DamageError(f"{folder / RECORD} is missing from the package")
    if entry.digest and not digest.startswith(entry.digest):
        raise InputError(
            f"{folder} does not hold the model that the registry names {name!r}: its digest differs"
        )
    return package


def _with_tower(text: str, registry: Registry) -> Path:
    base, _, vision = text.rpartition("+")
    if base in registry.candidates or Path(base, MANIFEST).is_file():
        raise InputError(f"{base} is a model, and only a base takes a tower with no training")
    found = NamedVision.find(vision, NamedBase.find(base, registry), registry)
    assert found, "a name was given"
    return from_base_and_tower(found)


def _name_of(source: str) -> str:
    if is_url(source):
        source = (hub_repository(source) or [shown(source)])[0]
    return Path(source).absolute().name.removesuffix(".tar")


def _fetch(entry: CandidateEntry, registry: Registry) -> Path:
    source = entry.source
    if ref_kind(source) == "hub":
        source = f"hf://{source}"
    if is_url(source):
        if entry.sha256 or not (on_hub := hub_repository(source)):
            return download(source, entry.sha256)
        return _from_hub(on_hub[0], on_hub[1] or entry.revision, registry)
    path = registry.path_or_unknown("candidates", source).absolute()
    if entry.sha256 and (path.is_dir() or file_digest(path) != entry.sha256):
        raise DamageError(f"{path} is not the archive whose SHA-256 the registry gives")
    folder = path if path.is_dir() else unpack(path)
    return (
        from_base(NamedBase.find(str(folder), replace(registry, candidates={})))
        if is_bare_base(folder)
        else folder
    )


def _from_hub(repository: str, revision: str | None, registry: Registry) -> Path:
    """A package is fetched whole. A base often has its weights in many formats, of which loading fetches one."""
    from huggingface_hub import snapshot_download

    known = [entry.source for entry in registry.bases.values()]
    known += [entry.source for entry in registry.candidates.values() if entry.base == entry.source]
    if repository not in known:
        with reaching_hub(repository, revision):
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=MARKERS))
        if not is_bare_base(folder):
            return fetch_from_hub(repository, revision)
    bases = {**registry.bases, repository: BaseEntry(source=repository, revision=revision)}
    return from_base(NamedBase.find(repository, replace(registry, bases=bases, candidates={})))


def check_name_for(name: str, run: str, registry: Registry, replace: bool) -> None:
    """Before any work: the name must be free, or already that of what this run makes."""
    digest = name in registry.candidates and registry.candidates[name].digest
    if not (
        digest
        and (packages_folder() / digest).is_dir()
        and Package(name, packages_folder() / digest, digest).record.get("run") == run
    ):
        check_name_is_free(name, registry, replace)


def load(
    model: str | Path,
    *,
    vision: str | None = None,
    device: str | None = None,
    precision: str = "auto",
    runtime: str = "auto",
) -> Decider:
    """Load a model, ready to answer.

    Args:
        model: A model's name, `name@digest`, a package's folder or archive, a URL or a Hub id. A base, given in any
            of those ways, answers with no training.
        vision: A tower with a text side, with which a base answers about images too. Any command takes the pair as
            `BASE+VISION`.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16`, `fp16` or `int8`.
        runtime: What runs the model: `auto`, `torch`, `onnx`, `openvino`, or one that a plugin gives.
    """
    if vision:
        read_registry().get("vision", vision)
    return find_model(f"{model}+{vision}" if vision else model).decider(device, precision, runtime)
