"""The user's data folder, hashing, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from shutil import rmtree
from typing import Any

from platformdirs import user_data_path

from zoo.plugins.errors import InputError


def home() -> Path:
    return Path(os.environ.get("ZOO_HOME") or user_data_path("decider-zoo")).expanduser().absolute()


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`, for a file or folder. It becomes `path` if the block succeeds."""
    if path.exists() and not path.is_file() and not path.is_dir():  # a pipe or device cannot be renamed over
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        if temporary.is_dir():
            rmtree(temporary)
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def refuse_overwrite(output: Path | str | None, *inputs: Path | str | None) -> None:
    """An output must never take the place of what it is made from."""
    if output and any(source and Path(source).resolve() == Path(output).resolve() for source in inputs):
        raise InputError(f"{output} is also an input; write the result to another file")


def check_format(found: Any, known: int, where: Path | str) -> None:
    if not isinstance(found, int) or not 1 <= found <= known:
        raise InputError(
            f"{where} has format {found!r}, and this release reads up to {known}; upgrade decider-zoo"
        )
