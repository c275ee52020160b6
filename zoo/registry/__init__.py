"""The registry: named bases, recipes, datasets, bake-offs and candidates, read from layers of TOML."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zoo.plugins
from zoo.files import check_format, home
from zoo.plugins.errors import InputError, unknown
from zoo.plugins.manager import plugins, working_plugins
from zoo.registry.datasets import DatasetEntry
from zoo.registry.fields import ref_kind, validated
from zoo.registry.recipes import RecipeEntry
from zoo.registry.schema import (
    ENTRY_TYPES,
    BakeoffEntry,
    BaseEntry,
    CandidateEntry,
    VisionEntry,
    check_name,
)
from zoo.urls import shown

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
    """The entries of all layers, by kind and name."""

    bases: dict[str, BaseEntry] = field(default_factory=dict)
    vision: dict[str, VisionEntry] = field(default_factory=dict)
    recipes: dict[str, RecipeEntry] = field(default_factory=dict)
    datasets: dict[str, DatasetEntry] = field(default_factory=dict)
    bakeoffs: dict[str, BakeoffEntry] = field(default_factory=dict)
    candidates: dict[str, CandidateEntry] = field(default_factory=dict)
    origins: dict[tuple[str, str], Path] = field(default_factory=dict)
    """The file of each (kind, name)."""
    installed: frozenset[Path] = frozenset()
    """The files of the built-in layer and of plugins."""

    @property
    def default_base(self) -> str:
        """The base for a job that names none: the first of the starter bake-off."""
        return str(next(iter(self.bakeoffs["starter"].arms.values())).base)

    def get(self, kind: str, name: str) -> Any:
        if name not in getattr(self, kind):
            raise self.unknown(kind, name)
        return getattr(self, kind)[name]

    def path_or_unknown(self, kind: str, name: str) -> Path:
        """Return the existing path that a name outside the registry stands for."""
        if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (these never raise)
            return Path(path)
        if (found := ref_kind(name)) == "url":
            raise InputError(f"{shown(name)}: a {NOUNS[kind]} cannot be given as a URL; download it first")
        if found in ("path", "hub"):
            raise InputError(f"{name}: no such file or folder")
        raise self.unknown(kind, name)

    def unknown(self, kind: str | None, name: str) -> InputError:
        """Make the error for a name that no layer holds. A plugin that cannot be loaded may be the cause."""
        broken = [found for found in plugins().values() if found.may_have("registry") and found.fault]
        causes = "".join(
            f"\nThe plugin {found.name!r} ({found.origin}) may register it, but cannot be loaded: "
            f"{found.fault}. Mend or reinstall that plugin; `zoo plugin list` shows its state."
            for found in broken
        )
        known = {known for its_kind, known in self.origins if kind in (None, its_kind)}
        return InputError(f"{unknown(NOUNS[kind] if kind else 'name', name, known)}{causes}")

    def is_users(self, kind: str, name: str) -> bool:
        """Tell whether the user wrote an entry, and not the project or a plugin."""
        return self.origins.get((kind, name)) not in self.installed

    def context(self, folder: Path) -> dict[str, Any]:
        """Return what `validated` needs to tell names from paths relative to `folder`."""
        return {"folder": folder.absolute(), "names": {"base", *(name for _, name in self.origins)}}


def user_registry() -> Path:
    return home() / "registry.toml"


def read_registry(extra: Path | None = None) -> Registry:
    """Read all the layers, later over earlier, with `extra` last."""
    paths = [Path(zoo.plugins.__file__).parents[1] / name for name in ("registry.toml", "datasets.toml")]
    paths += [Path(path) for found in working_plugins("registry") if (path := found.ask("registry"))]
    registry = Registry(installed=frozenset(paths))
    users = [path for path in (user_registry(), Path("registry.toml").absolute()) if path.is_file()]
    # In a clone of the project, ./registry.toml is the built-in layer, which must not override the user's.
    paths += [path for path in users if path.read_bytes() != paths[0].read_bytes()]
    tables = {}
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
