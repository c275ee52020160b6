"""Results stored under a hash of all that they depend on. This gives resume and reuse."""

import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from zoo.files import digest_of, home
from zoo.progress import say

RUNS_FORMAT = 1
NUMERICS = 1
"""Raise this when a change to the core alters what a stored step would hold."""


def runs_folder() -> Path:
    folder = home() / "runs" / f"v{RUNS_FORMAT}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Step(NamedTuple):
    """A piece of work, named by what it depends on."""

    kind: str
    key: str

    @classmethod
    def of(cls, kind: str, **inputs: Any) -> Self:
        return cls(kind, digest_of({"kind": kind, "numerics": NUMERICS, **inputs}))

    @property
    def folder(self) -> Path:
        return runs_folder() / self.kind / self.key[:32]

    @property
    def is_done(self) -> bool:
        return self.folder.is_dir()

    def run(self, build: Callable[[Path], object]) -> bool:
        """Have `build` fill a folder, unless that is done. Returns whether the result was reused.

        `build` finds in its folder whatever an interrupted attempt left there.
        """
        if self.is_done:
            return True
        self.folder.parent.mkdir(exist_ok=True)
        lock = FileLock(self.folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another process that is working on the same {self.kind} step")
            lock.acquire()
        try:
            if self.is_done:
                return True
            partial = self.folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            build(partial)
            partial.rename(self.folder)
            return False
        finally:
            lock.release()


class RowCache:
    """Bytes for each of many small inputs, such as a teacher's answer to each prompt."""

    def __init__(self, step: Step) -> None:
        step.folder.parent.mkdir(exist_ok=True)
        self.db = sqlite3.connect(step.folder.with_suffix(".sqlite"), timeout=600)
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
        with self.db:
            self.db.executemany("INSERT OR IGNORE INTO rows VALUES (?, ?)", items)
