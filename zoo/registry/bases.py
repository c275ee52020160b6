"""Bases: resolving a name to exact files, and to the plugin that reads them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from zoo.files import digest_of, file_digest, home, write_json
from zoo.plugins import Base, InputError
from zoo.plugins.checkpoint import COMMIT
from zoo.plugins.errors import DamageError, error_context
from zoo.plugins.manager import Plugin, claimant, plugin
from zoo.plugins.portable import format_of
from zoo.registry import Registry
from zoo.registry.fields import explained, ref_kind
from zoo.registry.schema import BaseEntry

REVISIONS = "revisions.json"
CHECKPOINT_ENDINGS = (".json", ".safetensors", ".bin", ".txt", ".model", ".jinja")


class Pinned(BaseModel):
    """Exact files and their plugin, as a package records them."""

    name: str
    source: str
    revision: str | None = None
    sha256: str | None = None
    """The hash of a local folder's contents."""
    plugin: str
    options: dict[str, Any] = {}
    pooling: Literal["mean", "first", "last"] | None = None
    prefix: str = ""

    def files(self) -> Base:
        """Return the files, which for a local folder must still be the recorded ones."""
        base = Base(self.source, self.revision, self.options)
        if self.sha256 and folder_digest(Path(self.source)) != self.sha256:
            raise DamageError(f"the files in {self.source} are not those that this model was trained on")
        return base

    @property
    def identity(self) -> dict[str, Any]:
        """All that a result computed from these files depends on."""
        return {**self.model_dump(exclude={"name"}), "code": plugin(self.plugin).fingerprint}


def folder_digest(folder: Path) -> str:
    if not folder.is_dir():
        raise InputError(f"the base's folder {folder} is missing")
    files = [path for path in folder.iterdir() if path.suffix in CHECKPOINT_ENDINGS and path.is_file()]
    return digest_of({path.name: file_digest(path) for path in files})


def _recorded_revisions() -> dict[str, str]:
    record = home() / REVISIONS
    try:
        return dict(json.loads(record.read_bytes())) if record.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{record}: {error}; mend it, or remove it to pin each source anew") from None


def record_revision(source: str, revision: str | None, commit: str) -> None:
    """Record the commit that a branch or tag names, unless one is recorded already."""
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / "revisions.lock"):
        write_json(home() / REVISIONS, {f"{source}@{revision or 'main'}": commit} | _recorded_revisions())


def known_revision(source: str, revision: str | None) -> str | None:
    if revision and COMMIT.fullmatch(revision):
        return revision
    return _recorded_revisions().get(f"{source}@{revision or 'main'}")


def pinned_revision(source: str, revision: str | None, library: str | None = None) -> str:
    """Return the commit that a branch or tag named when it was first used here.

    open_clip saves no `config.json`, and a mirror answers for a missing one as it does for a missing repository.
    """
    if known := known_revision(source, revision):
        return known
    files = Base(source, revision)
    config = (library == "open_clip" and files.file("open_clip_config.json")) or files.file("config.json")
    if config is None:
        files.config  # noqa: B018 (it raises, and says what the repository is instead)
        raise InputError(f"{source} has no config.json")
    record_revision(source, revision, config.parent.name)  # the Hub's cache names a snapshot for its commit
    return pinned_revision(source, revision)


def for_planning(source: str, revision: str | None, options: dict[str, Any]) -> Base:
    """Return a base for hooks that read no weights, at its recorded commit if it has one."""
    return Base(source, known_revision(source, revision) or revision, options, shapes_only=True)


def checked_options(reader: Plugin, options: dict[str, Any]) -> dict[str, Any]:
    """Have a plugin check its options, and explain any report from pydantic."""
    try:
        return reader.call("options", options=options)
    except ValidationError as report:
        raise explained(report, "options") from None


def pin(name: str, source: str, revision: str | None, reader: Plugin, options: dict[str, Any]) -> Pinned:
    is_local = Path(source).is_absolute()
    return Pinned(
        name=name,
        source=source,
        revision=None if is_local else pinned_revision(source, revision, options.get("library")),
        sha256=folder_digest(Path(source)) if is_local else None,
        plugin=reader.name,
        options=options,
    )


def _refuse_finished_model(name: str, source: str, registry: Registry) -> None:
    """A published model's folder can look like a base, but without its head and prompt it answers otherwise."""
    if Path(source).is_absolute():
        claim = format_of(Path(source))
        what = claim and f"in the {claim[0].name} format"
    else:
        names = [key for key, model in registry.candidates.items() if model.source == source != model.base]
        is_also_base = any(base.source == source for base in registry.bases.values())
        what = f"named {names[0]!r}" if names and not is_also_base else None
    if what:
        raise InputError(
            f"{name} is a finished model {what}, and not a base; give it to `zoo.load`, or as an arm's `candidate`"
        )


@dataclass
class NamedBase:
    """A base given by registry name, Hub id or folder. Only the properties that need them fetch any file."""

    name: str
    entry: BaseEntry

    @classmethod
    def find(cls, name: str, registry: Registry) -> "NamedBase":
        entry = registry.bases.get(name)
        if entry is None:
            is_hub_id = ref_kind(name) == "hub"
            entry = BaseEntry(
                source=name if is_hub_id else str(registry.path_or_unknown("bases", name).resolve())
            )
            name = name if is_hub_id else Path(entry.source).name
        _refuse_finished_model(name, entry.source, registry)
        same = next((e for e in registry.bases.values() if e.source == entry.source and e.plugin), None)
        if entry.plugin is None and same:
            inherited = {
                key: getattr(same, key)
                for key in ("plugin", "revision", "options", "shape", "pooling", "prefix")
            }
            entry = entry.model_copy(update={k: v for k, v in inherited.items() if not getattr(entry, k)})
        return cls(name, entry)

    @cached_property
    def plugin_name(self) -> str:
        files = for_planning(self.entry.source, self.entry.revision, {})
        return self.entry.plugin or claimant(str(files.config.get("model_type"))).name

    @property
    def plugin(self) -> Plugin:
        return plugin(self.plugin_name)

    @cached_property
    def options(self) -> dict[str, Any]:
        with error_context(f"base {self.name!r}"):
            return checked_options(self.plugin, self.entry.options)

    @property
    def unpinned(self) -> Base:
        return for_planning(self.entry.source, self.entry.revision, self.options)

    @property
    def is_pinned(self) -> bool:
        """Whether `pinned` is known without asking the Hub."""
        source, revision = self.entry.source, self.entry.revision
        return Path(source).is_absolute() or known_revision(source, revision) is not None

    @cached_property
    def pinned(self) -> Pinned:
        files = pin(self.name, self.entry.source, self.entry.revision, self.plugin, self.options)
        return files.model_copy(update={"pooling": self.entry.pooling, "prefix": self.entry.prefix})
