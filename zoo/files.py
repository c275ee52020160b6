"""The user's data folder, hashing, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import re
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from shutil import copymode, rmtree
from typing import Any, BinaryIO

from platformdirs import user_data_path

from zoo.plugins.errors import InputError

if sys.platform != "win32":
    import fcntl

_held: dict[Path, int] = {}
"""The home that this process uses, and the descriptor on which it holds a shared lock."""
_holding = threading.RLock()


def home() -> Path:
    """The folder `ZOO_HOME`. From its first use until it ends, a process holds it against `zoo clean`."""
    path = Path(os.environ.get("ZOO_HOME") or user_data_path("decider-zoo")).expanduser().absolute()
    if path not in _held and sys.platform != "win32":
        with _holding, suppress(OSError):  # it may not exist yet, or its file system may have no locks
            release_home()
            _held[path] = os.open(path, os.O_RDONLY)
            fcntl.flock(_held[path], fcntl.LOCK_SH)
    return path


def release_home() -> None:
    with _holding:
        while _held:
            os.close(_held.popitem()[1])


@contextmanager
def home_alone() -> Iterator[bool]:
    """Whether no other process holds the home. If none does, any that comes waits until the block ends."""
    is_alone = True
    try:
        if (descriptor := _held.get(home())) is not None:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        is_alone = not isinstance(error, BlockingIOError)
    try:
        yield is_alone
    finally:
        release_home()
        home()


def take_standard_input() -> BinaryIO:
    """Standard input, for a thread to wait on. The rest of the process finds it empty from now on.

    On Windows, a library that looks at standard input as it loads, as numpy does, would wait behind that thread.
    """
    taken = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return taken


def is_file(path: Path) -> bool:
    """Whether the path is a file. Unlike `Path.is_file`, text too long for a path gives False."""
    return os.path.isfile(path)  # noqa: PTH113


def digest_of(value: Any) -> str:
    """The SHA-256 of JSON data; the order of an object's keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    stat = path.stat()
    return _file_digest(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=1 << 18)
def _file_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path, deep: bool = False) -> None:
    """Have the disk hold a file, or a folder's entries; with `deep`, all that is under it too."""
    for entry in (*(path.rglob("*") if deep else ()), path):
        if entry.is_file() or (entry.is_dir() and os.name == "posix"):
            descriptor = os.open(entry, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def apply_umask(path: Path) -> None:
    """Give a file, or a folder and all that is in it, the mode that a new one would get there.

    safetensors, `tempfile` and tar archives leave files that only their owner can read.
    """
    sample = path.with_name(f".{uuid.uuid4().hex}")  # `os.umask` can be read only by changing it
    sample.mkdir()
    folder_mode = sample.stat().st_mode & 0o7777
    sample.rmdir()
    for entry in (path, *path.rglob("*")):
        mode = folder_mode if entry.is_dir() else folder_mode & 0o666
        if not entry.is_symlink() and entry.stat().st_mode & 0o777 != mode & 0o777:
            entry.chmod(mode)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`, for a file or folder. It becomes `path` if the block succeeds.

    A file that replaces another keeps that one's mode. Anything else gets the umask's.
    """
    if path.exists() and not path.is_file() and not path.is_dir():  # a pipe or device cannot be renamed over
        yield path
        return
    if any(
        re.fullmatch(r"[A-Za-z][\w+.-]+:", folder.name) and not folder.exists() for folder in path.parents
    ):
        raise InputError(f"{path} is a URL, and an output must be a local path; `zoo push` uploads a model")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
        apply_umask(temporary)
        flush(temporary, deep=True)
        if path.is_file() and path.stat().st_mode != temporary.stat().st_mode:
            copymode(path, temporary)
        if temporary.is_dir() and path.is_dir():
            path.rmdir()  # Windows renames nothing over a folder, even an empty one
        temporary.replace(path)
        flush(path.parent)
    finally:
        if temporary.is_dir():
            rmtree(temporary)
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def refuse_overwrite(output: Path | str | None, *inputs: Path | str | None) -> None:
    """Refuse an output path that is also one of the inputs."""
    if output and any(source and Path(source).resolve() == Path(output).resolve() for source in inputs):
        raise InputError(f"{output} is also an input; write the result to another file")


def check_format(found: Any, known: int, where: Path | str) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{where} has format {found!r:.80}, which must be a whole number from 1 to {known}")
    if found > known:
        raise InputError(
            f"{where} has format {found}, and this release reads up to {known}; upgrade decider-zoo"
        )


def check_runs_format(known: int) -> None:
    """Refuse a home with runs of a newer format, whose log of rules this release would not see."""
    for folder in home().glob("runs/v[1-9]*/"):
        if folder.name[1:].isdecimal():
            check_format(int(folder.name[1:]), known, folder)
