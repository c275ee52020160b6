"""The registry: named bases, recipes, datasets, bake-offs and candidates, read from layers of TOML."""

import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from zoo.files import check_format, home
from zoo.plugins.errors import InputError, unknown
from zoo.plugins.manager import working_plugins
from zoo.registry.datasets import DatasetEntry
from zoo.registry.fields import FILE_ENDINGS, validated
from zoo.registry.recipes import RecipeEntry
from zoo.registry.schema import (
    ENTRY_TYPES,
    BakeoffEntry,
    BaseEntry,
    CandidateEntry,
    VisionEntry,
    check_name,
)

REGISTRY_FORMAT = 1
NOUNS = {
    "bases": "base",
    "vision": "vision adapter",
    "recipes": "recipe",
    "datasets": "dataset",
    "bakeoffs": "bake-off",
    "candidates": "model",
}


@dataclass
class Registry:
    bases: dict[str, BaseEntry] = field(default_factory=dict)
    vision: dict[str, VisionEntry] = field(default_factory=dict)
    recipes: dict[str, RecipeEntry] = field(default_factory=dict)
    datasets: dict[str, DatasetEntry] = field(default_factory=dict)
    bakeoffs: dict[str, BakeoffEntry] = field(default_factory=dict)
    candidates: dict[str, CandidateEntry] = field(default_factory=dict)
    origins: dict[tuple[str, str], Path] = field(default_factory=dict)
    """The file of each (kind, name)."""

    def get(self, kind: str, name: str) -> Any:
        if name not in getattr(self, kind):
            raise unknown(NOUNS[kind], name, getattr(self, kind))
        return getattr(self, kind)[name]

    def path_or_unknown(self, kind: str, name: str) -> Path:
        """The existing path that a name outside the registry stands for."""
        path = Path(name).expanduser()
        if name and path.exists():
            return path
        if "/" in name or name.lower().endswith((*FILE_ENDINGS, ".toml")):
            raise InputError(f"{name}: no such file or folder")
        raise unknown(NOUNS[kind], name, getattr(self, kind))

    def context(self, folder: Path) -> dict[str, Any]:
        """What `validated` needs to tell names from paths relative to `folder`."""
        return {"folder": folder.absolute(), "names": {"base", *(name for _, name in self.origins)}}


def user_registry() -> Path:
    return home() / "registry.toml"


def read_registry(extra: Path | None = None) -> Registry:
    """All the layers, later over earlier, with `extra` last."""
    paths = [Path(str(files("zoo") / name)) for name in ("registry.toml", "datasets.toml")]
    paths += [Path(path) for found in working_plugins("registry") if (path := found.ask("registry"))]
    own = [path for path in (user_registry(), Path("registry.toml").absolute()) if path.is_file()]
    # In a clone of the project, ./registry.toml is the built-in layer, which must not override the user's.
    paths += [path for path in own if path.read_bytes() != paths[0].read_bytes()]
    tables, registry = {}, Registry()
    for path in [*paths, *([extra.absolute()] if extra else [])]:
        for kind, entries in read_layer(path).items():
            for name, table in entries.items():
                tables[kind, name], registry.origins[kind, name] = table, path
    contexts = {path: registry.context(path.parent) for path in set(registry.origins.values())}
    for (kind, name), path in registry.origins.items():
        entry = validated(ENTRY_TYPES[kind], tables[kind, name], f"{path}: {kind}.{name}", contexts[path])
        getattr(registry, kind)[name] = entry
    return registry


def read_layer(path: Path) -> dict[str, dict[str, Any]]:
    try:
        layer = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    check_format(layer.pop("format", REGISTRY_FORMAT), REGISTRY_FORMAT, path)
    try:
        for kind, entries in layer.items():
            if kind not in ENTRY_TYPES:
                raise unknown("kind", kind, ENTRY_TYPES)
            if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
                raise InputError(f"`{kind}` must hold named tables, such as [{kind}.my-name]")
            for name in entries:
                check_name(name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return layer
