"""A local worker. It reads tasks on standard input, runs them on the device in its arguments, and writes results."""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from zoo.files import take_standard_input


def _listen(source: BinaryIO, tasks: SimpleQueue[Any]) -> None:
    """The end of the input is the word to save and stop. It also ends if the parent is killed."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            tasks.put(pickle.load(source))
    tasks.put(None)
    signal.raise_signal(signal.SIGTERM)


def main(device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all, and the parent passes it on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the training loop puts it off; nothing else needs to
    source, replies = take_standard_input(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    tasks: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(source, tasks), daemon=True).start()

    import torch

    from zoo.execution.tasks import run_task
    from zoo.model.torsos import loading_once

    if torch.device(device).type == "cuda":
        torch.cuda.set_device(torch.device(device).index or 0)  # custom kernels run on the current device
    with suppress(BrokenPipeError), loading_once():
        for task, splits in iter(tasks.get, None):
            pickle.dump(run_task(task, splits, device), replies)
            replies.flush()


if __name__ == "__main__":
    main(sys.argv[1])
