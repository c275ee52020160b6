"""Packages in other formats, and bare bases. Each is converted once, to an ordinary package in the model store."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.data.splits import SeenRows
from zoo.files import file_digest
from zoo.model.spec import MANIFEST
from zoo.packages.model_store import packages_folder
from zoo.packages.untrained import untrained_weights, with_tower
from zoo.plugins.errors import InputError, unknown
from zoo.plugins.manager import Plugin, working_plugins
from zoo.plugins.portable import format_of
from zoo.registry import Registry
from zoo.registry.bases import NamedBase
from zoo.registry.schema import CandidateEntry
from zoo.registry.towers import NamedVision
from zoo.store import Artifact

if TYPE_CHECKING:
    from zoo.model.weights import Weights


def formats(hook: str) -> dict[str, Plugin]:
    return {found.name: found for found in working_plugins(hook)}


def writer(name: str) -> Plugin:
    writers = formats("write_package")
    if name not in writers:
        raise unknown("format", name, ["zoo", *writers])
    return writers[name]


def converted(folder: Path, entry: CandidateEntry, registry: Registry) -> Path:
    """The package that a folder in another format stands for."""
    if not (found := format_of(folder)):
        raise InputError(
            f"{folder} is not a package: it has no zoo.json or config.json, and is in no other known format "
            f"({', '.join(formats('read_package'))})"
        )
    reader, names = found
    files = {name: file_digest(folder / name) for name in names}
    record = {"converted_from": {"format": reader.name, "files": files}, "license": entry.license}

    def read() -> Weights:
        from zoo.packages.portable import from_portable

        return from_portable(
            reader.ask("read_package", folder=folder, options=entry.options), folder, registry
        )

    return _stored(read, record, folder=str(folder), options=entry.options, code=reader.fingerprint)


def is_bare_base(folder: Path) -> bool:
    """Whether a folder holds a transformers checkpoint that is no package of any format."""
    return (folder / "config.json").is_file() and not (folder / MANIFEST).exists() and not format_of(folder)


def from_base(base: NamedBase) -> Path:
    """The package in which a base answers untrained."""
    record = {"base": {"source": base.pinned.source, "revision": base.pinned.revision}}
    return _stored(lambda: untrained_weights(base), record, name=base.name, base=base.pinned.identity)


def from_base_and_tower(vision: NamedVision) -> Path:
    """The package in which a base answers untrained, about images too."""
    base, tower = vision.base.pinned, vision.pinned
    return _stored(
        lambda: with_tower(untrained_weights(vision.base), vision),
        {"base": {"source": base.source, "revision": base.revision}},
        name=[vision.base.name, vision.name],
        base=base.identity,
        tower=tower and tower.identity,
    )


def _stored(make: Callable[[], Weights], record: dict[str, Any], **inputs: Any) -> Path:
    """The folder of the package that `make` gives, which is called only for new `inputs`."""

    def convert(result: Path) -> None:
        from zoo.packages.writing import store_model

        digest = store_model(make(), {**record, "scores": {}}, None, SeenRows(is_complete=False))
        (result / "digest").write_text(digest)

    step = Artifact.of("converted", record=record, **inputs)
    step.run(convert)
    if not (packages_folder() / (step.folder / "digest").read_text()).is_dir():
        convert(step.folder)
    return packages_folder() / (step.folder / "digest").read_text()
