"""The `strands-decider` package, answering in a process of its own: nothing of ours can help or slow it."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zoo.plugins.errors import CheckError

PROGRAM = """
import json, sys
answers, sys.stdout = sys.stdout, sys.stderr
from strands_decider.infer import load_engine
from strands_decider.schema import SystemOneRequest
engine = load_engine(sys.argv[1], device=sys.argv[2])
for line in sys.stdin:
    replies = [engine.evaluate(SystemOneRequest(**request)).model_dump() for request in json.loads(line)]
    print(json.dumps(replies), file=answers, flush=True)
"""


def is_installed() -> bool:
    return find_spec("strands_decider") is not None


@contextmanager
def peer(checkpoint: Path, device: str) -> Iterator[Callable[[list[dict[str, Any]]], list[dict[str, Any]]]]:
    """Yields a function from requests to the peer's replies, with its default settings."""
    log = checkpoint.with_suffix(".log")
    command = [sys.executable, "-c", PROGRAM, str(checkpoint), device]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):

        def ask(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
            assert process.stdin and process.stdout
            print(json.dumps(requests), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise CheckError(f"the peer stopped: {log.read_text().strip().rpartition(chr(10))[2]}")
            return json.loads(line)

        yield ask
