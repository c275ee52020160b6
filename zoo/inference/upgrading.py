"""Compiling a busy model for a quicker runtime, in another process, while it goes on answering."""

import os
import subprocess
import sys
import threading
import weakref

from zoo.inference.compiling import Compiler
from zoo.inference.runtimes import choose
from zoo.plugins import Device
from zoo.plugins.manager import part
from zoo.plugins.runtime import Runtime
from zoo.progress import logger

BUSY_SECONDS = 3.0
"""A model that has spent this long on answers is likely to be asked much more."""
LONG_JOB_FLOPS = 3e13
"""About a minute on two cores. Such a job ends sooner if it waits for the compiler."""
CAN_START_PYTHON = bool(sys.executable) and not getattr(sys, "frozen", False)
"""In a bundled application, `sys.executable` is that application."""
PROGRAM = "import sys, zoo; zoo.load(sys.argv[1], device='cpu', precision=sys.argv[2], runtime=sys.argv[3])"


class Upgrade:
    """The way from a loaded package's present runtime to a quicker one. The other process ends when this one does."""

    def __init__(self, compiler: Compiler, runtime: str, device: Device) -> None:
        self.compiler, self.runtime, self.device = compiler, runtime, device
        self.busy_seconds = 0.0
        self.ready: Runtime | None = None
        """The new runtime, once it is compiled and has passed its check."""
        self._waiter: threading.Thread | None = None
        self._lock = threading.Lock()

    def advance(self, flops: float) -> bool:
        """Before a job of this much arithmetic: start if that will pay, and wait if that will. Is it over now?"""
        is_long = flops > LONG_JOB_FLOPS
        with self._lock:
            if self._waiter is None and (is_long or self.busy_seconds > BUSY_SECONDS):
                self._waiter = self._start()
        if is_long and self._waiter:
            logger.info(f"Compiling {self.compiler.name} for {self.runtime} first, once")
            self._waiter.join()
        return self._waiter is not None and not self._waiter.is_alive()

    def _start(self) -> threading.Thread:
        assert self.compiler.stored
        arguments = [str(self.compiler.stored[0].folder.absolute()), self.device.dtype, self.runtime]
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        weakref.finalize(self, process.terminate)
        waiter = threading.Thread(target=_load_when_done, args=(weakref.ref(self), process), daemon=True)
        waiter.start()
        return waiter


def _load_when_done(reference: "weakref.ref[Upgrade]", process: "subprocess.Popen[bytes]") -> None:
    """This thread must never trace: while torch does, its modules fail in other threads."""
    if process.wait() == 0 and (upgrade := reference()) and upgrade.compiler.stored:
        compiler, name, device = upgrade.compiler, upgrade.runtime, upgrade.device
        if choose(*upgrade.compiler.stored, device)[0] == name:
            upgrade.ready = part("runtime", name)(compiler.compiled(name, device)[0], device)
