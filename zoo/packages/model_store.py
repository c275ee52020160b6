"""The model store: the packages in `ZOO_HOME`, kept by digest, and the names that point at them."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from zoo.data.splits import SeenRows
from zoo.files import atomic_write, flush, home
from zoo.packages.archive import export
from zoo.packages.sums import SHORT_DIGEST, check_sums
from zoo.plugins.errors import DamageError, InputError
from zoo.registry import REGISTRY_FORMAT, Registry, read_registry, user_registry
from zoo.registry.schema import check_name
from zoo.urls import shown

RECORD = "recipe.json"
TUNED, INCOMPLETE = "tuned:", "incomplete"
"""In a file of seen rows: the prefix of a calibration or selection row's key, and the line that admits gaps."""


def packages_folder() -> Path:
    folder = home() / "packages"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder on the store's file system, so that a package can be renamed into place."""
    with tempfile.TemporaryDirectory(prefix=".", dir=packages_folder()) as folder:
        yield Path(folder)


def reference(name: str, digest: str) -> str:
    return f"{name}@{digest[:SHORT_DIGEST]}"


def by_digest(prefix: str) -> Path:
    found = list(packages_folder().glob(f"{prefix}*/")) if re.fullmatch("[0-9a-f]{6,64}", prefix) else []
    if len(found) != 1:
        raise InputError(
            f"{len(found) or 'no'} packages in {packages_folder()} have a digest that starts with {prefix!r}"
        )
    return found[0]


def store_package(folder: Path, digest: str) -> Path:
    """Move a finished package into the store. One that is already there stays."""
    place = packages_folder() / digest
    with FileLock(packages_folder() / ".lock"):
        if not place.exists():
            flush(folder, deep=True)
            folder.rename(place)
            flush(packages_folder())
    return place


def copy_to_store(folder: Path, digest: str) -> str:
    """Copy a verified package from elsewhere into the store, in place of a damaged copy if there is one."""
    place = packages_folder() / digest
    if not _is_whole(place):
        with scratch_folder() as scratch:
            export(folder, scratch / "package")
            with FileLock(packages_folder() / ".lock"):
                if place.exists() and not _is_whole(place):
                    place.rename(scratch / "damaged")
            store_package(scratch / "package", digest)
    return digest


def _is_whole(place: Path) -> bool:
    try:
        return check_sums(place, []) == place.name
    except DamageError:
        return False


def record_seen(digest: str, seen: SeenRows) -> None:
    """Add to the rows that a model is known to have seen.

    Their keys stay on this machine: in a package they would reveal who is among the rows.
    """
    if not seen.keys:
        return
    with FileLock(packages_folder() / ".lock"):
        if (earlier := read_seen(digest)).keys:
            both = seen | earlier
            seen = SeenRows(both.trained, both.tuned, seen.is_complete or earlier.is_complete)
        lines = [*sorted(seen.trained), *(TUNED + key for key in sorted({*seen.tuned} - {*seen.trained}))]
        with atomic_write(packages_folder() / f"{digest}.seen") as temporary:
            temporary.write_text("\n".join(lines if seen.is_complete else [*lines, INCOMPLETE]))


def read_seen(digest: str) -> SeenRows:
    """With no record, the model was made elsewhere, and what it saw is unknown."""
    path = packages_folder() / f"{digest}.seen"
    lines = set(path.read_text().split()) if path.exists() else set()
    tuned = {line.removeprefix(TUNED) for line in lines if line.startswith(TUNED)}
    trained = {line for line in lines if not line.startswith(TUNED)} - {INCOMPLETE}
    return SeenRows(trained, tuned, bool(lines) and INCOMPLETE not in lines)


def check_name_is_free(name: str, registry: Registry, replace: bool, digest: str | None = None) -> None:
    """A name may go to `digest` if it is unused or already that model's, or if the user says so."""
    check_name(name)
    entry = registry.candidates.get(name)
    if entry is None or (digest and entry.digest == digest):
        return
    origin = registry.origins["candidates", name]
    if origin != user_registry() and origin.parent == Path.cwd():
        raise InputError(f"the name {name!r} is set in {origin}, which would hide this model; choose another")
    if not replace:
        holder = reference(name, entry.digest) if entry.digest else shown(entry.source)
        raise InputError(
            f"the name {name!r} belongs to another model ({holder}); choose another, or pass --replace"
        )


def _won_by_bakeoff(name: str, registry: Registry) -> bool:
    """Whether a bake-off of this name gave it. The entry's description says so, in every format of registry."""
    entry = registry.candidates.get(name)
    is_users = entry and entry.digest and registry.origins["candidates", name] == user_registry()
    return bool(entry and is_users and entry.description.endswith(_winner_of(name)))


def _winner_of(name: str) -> str:
    return f", the winner of the bake-off {name}"


def check_name_for_bakeoff(name: str, registry: Registry, replace: bool) -> None:
    """A bake-off may move a name that a bake-off of that name gave."""
    check_name_is_free(name, registry, replace or _won_by_bakeoff(name, registry))


def name_winner(name: str, digest: str, arm: str, replace: bool) -> str | None:
    """Give a bake-off's name to its winner. The result is the model that had the name, which is kept."""
    with _registry_lock():
        registry = read_registry()
        check_name_is_free(name, registry, replace or _won_by_bakeoff(name, registry), digest)
        holder = _write_entry(name, digest, arm + _winner_of(name), registry)
    return holder and reference(name, holder)


def give_name(name: str, digest: str, replace: bool = False, description: str = "") -> str:
    """Point a name at a package in the store, and return `name@digest`. The model that had the name is kept."""
    with _registry_lock():
        registry = read_registry()
        check_name_is_free(name, registry, replace, digest)
        _write_entry(name, digest, description, registry)
    return reference(name, digest)


def _registry_lock() -> FileLock:
    return FileLock(user_registry().with_suffix(".lock"))


def _write_entry(name: str, digest: str, description: str, registry: Registry) -> str | None:
    """Write a name's entry, and return the digest that it had, which joins its history.

    The rest of the user's registry stays as they wrote it.
    """
    import tomlkit

    old = registry.candidates.get(name)
    is_stored = old and Path(old.source).parent == packages_folder().resolve()
    held = (Path(old.source).name if is_stored else old.digest) if old else None
    holder = None if held == digest else held
    earlier = [*(old.previous if old else []), *filter(None, [holder])]
    previous = [past for past in dict.fromkeys(earlier) if past != digest]
    path = user_registry()
    text = path.read_text(encoding="utf-8-sig") if path.exists() else f"format = {REGISTRY_FORMAT}\n"
    document = tomlkit.parse(text)
    entry = {"source": f"./packages/{digest}", "digest": digest, "description": description}
    document.setdefault("candidates", tomlkit.table(is_super_table=True))[name] = {
        **entry,
        **({"previous": previous} if previous else {}),
    }
    with atomic_write(path) as temporary:
        temporary.write_text(tomlkit.dumps(document), encoding="utf-8")
    return holder
