"""Results stored under a hash of all that they depend on. This gives resume and reuse."""

import errno
import hashlib
import os
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from zoo.files import apply_umask, atomic_write, check_runs_format, digest_of, flush, home
from zoo.plugins.errors import InputError
from zoo.progress import logger
from zoo.store.bucket import Bucket

RUNS_FORMAT = 1
NUMERICS = 3
"""Raise this when a change to the core alters what a stored step would hold."""
CHECKPOINT = "partial.pt"
SHARED_KINDS = ("train", "logits")
"""The steps that pass between machines."""
_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)
DISCARDED_KINDS = (*SHARED_KINDS, "states", "anchor", "teacher", "replay")


@contextmanager
def discarding_steps(folder: Path) -> Iterator[None]:
    """Within the block, this thread stores the steps of training in a folder that the caller will remove."""
    token = _scratch.set(folder)
    try:
        yield
    finally:
        _scratch.reset(token)


def runs_folder() -> Path:
    check_runs_format(RUNS_FORMAT)
    folder = home() / "runs" / f"v{RUNS_FORMAT}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _disk_errors(path: Path) -> Iterator[None]:
    """Raise a failed write as an `OSError`. SQLite and safetensors report one with other classes."""
    try:
        yield
    except sqlite3.OperationalError as error:
        is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL or not shutil.disk_usage(path.parent).free
        code, cause = (errno.ENOSPC, os.strerror(errno.ENOSPC)) if is_full else (errno.EIO, str(error))
        raise OSError(code, cause, str(path)) from error
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error)):
            code = int(found[1] or found[2])
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
    except OSError as error:
        if error.errno == errno.ENOSPC:
            error.filename = error.filename or str(path)
        raise


class Artifact(NamedTuple):
    """A stored result: a folder in the runs folder, named by a hash of what it depends on."""

    kind: str
    key: str

    @classmethod
    def of(cls, kind: str, **inputs: Any) -> Self:
        return cls(kind, digest_of({"kind": kind, "numerics": NUMERICS, **inputs}))

    @property
    def folder(self) -> Path:
        """Where the result lies. A bucket's copies are kept apart: a GPU may give other bits for the same key."""
        if self.kind in DISCARDED_KINDS and (scratch := _scratch.get()):
            return scratch / self.kind / self.key[:32]
        bucket = self._bucket
        return runs_folder() / self.kind / (digest_of([bucket.url, self.key]) if bucket else self.key)[:32]

    @property
    def is_done(self) -> bool:
        return self.folder.is_dir() or bool(self._bucket and self._bucket.has(f"{self._name}.tar"))

    @property
    def _bucket(self) -> Bucket | None:
        return Bucket.chosen() if self.kind in SHARED_KINDS and not _scratch.get() else None

    @property
    def _name(self) -> str:
        return f"v{RUNS_FORMAT}/{self.kind}/{self.key[:32]}"

    @property
    def _staging_dir(self) -> Path:
        """The folder of the unfinished result and of the checkpoint, which must outlast the result's storing."""
        return self.folder.with_suffix(".partial")

    def run(self, build: Callable[[Path], object]) -> bool:
        """Have `build` fill a folder, unless that is done. Returns whether the result was reused.

        `build` finds in its folder whatever an interrupted attempt left there.
        """
        is_reused = self.folder.is_dir()
        if not is_reused:
            self.folder.parent.mkdir(exist_ok=True)
            with self._locked(), _disk_errors(self._staging_dir):
                is_reused = self.folder.is_dir() or self._produce(build)
        shutil.rmtree(self._staging_dir, ignore_errors=True)
        return is_reused

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info(f"Waiting for another process that is working on the same {self.kind} step")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _produce(self, build: Callable[[Path], object]) -> bool:
        result, bucket, archive = self._staging_dir / "result", self._bucket, f"{self._name}.tar"
        result.mkdir(parents=True, exist_ok=True)
        is_reused = self.is_done
        if not is_reused:
            build(result)
        # Buckets have no locks, so two machines may do one step. Both then keep the result that came first.
        if bucket and (is_reused or not bucket.add_folder(archive, result)):
            bucket.get_folder(archive, result)
        apply_umask(result)
        flush(result, deep=True)
        result.rename(self.folder)
        flush(self.folder.parent)
        if bucket and self.kind == "train":
            bucket.remove(f"{self._name}.pt")
        return is_reused

    def save_checkpoint(self, state: bytes) -> None:
        """Keep what the next attempt should start from, until the step is done."""
        with atomic_write(self._staging_dir / CHECKPOINT) as temporary:
            temporary.write_bytes(state)
        if self._bucket:
            self._bucket.write(f"{self._name}.pt", state)

    def checkpoint(self) -> bytes | None:
        if self._bucket and (state := self._bucket.read(f"{self._name}.pt")):
            return state
        with suppress(FileNotFoundError):
            return (self._staging_dir / CHECKPOINT).read_bytes()
        return None


def stored_image(cell: Any) -> str:
    """The path of an embedded image, which is written once under the hash of its bytes."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(data, bytes) or not data:
        raise InputError("an image column holds no image bytes")
    digest = hashlib.sha256(data).hexdigest()
    path = home() / "images" / digest[:2] / digest
    if not path.exists():
        with atomic_write(path) as temporary:
            temporary.write_bytes(data)
    return str(path)


class RowCache:
    """A table of stored bytes for each of many small inputs, such as a teacher's answer to each prompt."""

    def __init__(self, step: Artifact) -> None:
        step.folder.parent.mkdir(exist_ok=True)
        self.path = step.folder.with_suffix(".sqlite")
        with _disk_errors(self.path):
            self.path.touch()  # SQLite would create it with 0644, whatever more the umask allows
            self.db = sqlite3.connect(self.path, timeout=600)
            self.db.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value BLOB)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.db.close()

    def __contains__(self, key: str) -> bool:
        return self.db.execute("SELECT 1 FROM rows WHERE key = ?", (key,)).fetchone() is not None

    def __getitem__(self, key: str) -> bytes:
        return self.db.execute("SELECT value FROM rows WHERE key = ?", (key,)).fetchone()[0]

    def update(self, items: Iterable[tuple[str, bytes]]) -> None:
        with _disk_errors(self.path), self.db:
            self.db.executemany("INSERT OR IGNORE INTO rows VALUES (?, ?)", items)
