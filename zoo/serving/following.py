"""The thread that watches the registry, and has the pool take a name's new model."""

import threading
import time
from pathlib import Path
from weakref import WeakSet

from zoo.files import release_home
from zoo.inference.decider import Decider
from zoo.registry import user_registry
from zoo.serving.pool import ModelPool, free_memory

POLL_SECONDS = 2.0
RETRY_SECONDS = 60.0
"""The time before a model that failed to load is tried again, unless the registry changes first."""


class Follower:
    """A watcher of the registry's files. It only reads their bytes, until they change."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool, self._stopping = pool, threading.Event()
        self._paths = user_registry(), Path("registry.toml").absolute()
        self._thread = threading.Thread(target=self._watch, name="zoo-registry", daemon=True)

    def start(self) -> None:
        if self._pool.followed:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        seen, refreshed = None, 0.0
        retired: WeakSet[Decider] = WeakSet()
        while not self._stopping.wait(POLL_SECONDS):
            is_recent = time.monotonic() - refreshed < RETRY_SECONDS
            if retired and is_recent:
                free_memory()  # a model that was replaced goes once its last request is answered
            contents = list(map(_content, self._paths))
            if contents != seen or (self._pool.stale and not is_recent):
                retired.update(self._pool.refresh())
                release_home()
                seen, refreshed = contents, time.monotonic()


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
