"""Each side of a comparison runs in a process of its own, so that none can help or slow another."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from zoo.plugins.errors import CheckError

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """The processes that this block starts are ended after this long, and asking them is then an error."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


class Process:
    def __init__(self, name: str, child: subprocess.Popen[str], log: IO[str]) -> None:
        self.name, self.child, self._log = name, child, log

    def ask(self, message: Any) -> Any:
        """One line of JSON in, and one out."""
        assert self.child.stdin and self.child.stdout
        try:
            print(json.dumps(message), file=self.child.stdin, flush=True)
        except BrokenPipeError:
            raise self.stopped() from None
        if not (line := self.child.stdout.readline()):
            raise self.stopped()
        return json.loads(line)

    def stopped(self) -> CheckError:
        code = self.child.wait()
        if (deadline := _deadline.get()) and time.monotonic() >= deadline:
            return CheckError(f"{self.name} ran out of time")
        self._log.seek(0)
        last = self._log.read().strip().rpartition("\n")[2]
        return CheckError(f"{self.name} stopped with exit code {code}: {last}")

    def memory(self) -> dict[str, float] | None:
        """Resident megabytes, now and at their peak. Only Linux tells."""
        status = Path(f"/proc/{self.child.pid}/status")
        if not status.exists():
            return None
        sizes = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", status.read_text()))
        return {"now_mb": int(sizes["VmRSS"]) / 1024, "peak_mb": int(sizes["VmHWM"]) / 1024}


@contextmanager
def python(name: str, *arguments: Any) -> Iterator[Process]:
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as child,
    ):
        deadline = _deadline.get()
        timer = threading.Timer((deadline or 0) - time.monotonic(), child.kill)
        if deadline:
            timer.start()
        try:
            yield Process(name, child, log)
        finally:
            timer.cancel()
            child.kill()
