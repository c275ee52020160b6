"""The local executor: one worker process on each device.

`multiprocessing` would import the user's script again in each worker, and lose all of them when one dies.
"""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from zoo.execution.tasks import RETRIES, PickledTask
from zoo.plugins import CheckError
from zoo.progress import logger

WORKER = ("-P", "-m", "zoo.execution.worker")


class Worker:
    def __init__(self, device: str) -> None:
        self.device, self.is_closed = device, False
        self.process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, pickled: PickledTask) -> Any:
        for _ in range(1 + RETRIES):
            if not (process := self._started()):
                break
            assert process.stdin and process.stdout
            with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):  # `stop` closes the pipe
                pickle.dump((pickled.task, pickled.splits), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            self.reap()
            if not self.is_closed:
                logger.warning(
                    f"{pickled.title}: the worker on {self.device} died, with code {process.returncode}"
                )
        return CheckError(
            f"its worker on {self.device} died {1 + RETRIES} times; it may have run out of memory"
        )

    def _started(self) -> subprocess.Popen[bytes] | None:
        with self._lock:
            if not self.process and not self.is_closed:
                variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                self.process = subprocess.Popen(
                    [sys.executable, *WORKER, self.device],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=variables,
                )
            return self.process

    def stop(self) -> None:
        with self._lock:
            self.is_closed = True
            if self.process and self.process.stdin:
                with suppress(OSError):
                    self.process.stdin.close()  # on Windows, `terminate` would give it no time to save

    def reap(self) -> None:
        with self._lock:
            process, self.process = self.process, None
        if process:
            with suppress(OSError), process:
                pass


class LocalExecutor:
    def __init__(self, devices: list[str]) -> None:
        self.workers = [Worker(device) for device in devices]
        self.threads = ThreadPoolExecutor(len(devices))
        self.idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self.workers:
            self.idle.put(worker)

    def run(self, tasks: list[PickledTask]) -> list[Any]:
        return list(self.threads.map(self._run_one, tasks))

    def _run_one(self, pickled: PickledTask) -> Any:
        worker = self.idle.get()
        try:
            return worker.run(pickled)
        finally:
            self.idle.put(worker)

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
        self.threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.reap()
