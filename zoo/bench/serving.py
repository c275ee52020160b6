"""Requests a second over HTTP, from many clients at once, beside `decide_many` on the same requests."""

import asyncio
import json
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any

from zoo.bench import peer
from zoo.bench.processes import python
from zoo.bench.subject import PEER, ZOO, Subject
from zoo.bench.workloads import workloads
from zoo.hardware import matmul_rate
from zoo.packages.loading import load
from zoo.plugins import CheckError
from zoo.progress import logger
from zoo.scoring.timing import interleaved, ratio
from zoo.serving.settings import KEY_VARIABLE

CLIENTS = 16
HOST = "127.0.0.1"
IN_PYTHON = "decide_many"
SMALL_FLOPS = 1e8
"""A model that takes fewer for a token gets more requests a round, so that a round is more than its start and end."""


def time_serving(subject: Subject, rounds: int) -> dict[str, Any]:
    """Each round has, for every client, one short request and some of the mixed stream."""
    device, encoder, runtime = subject.device, subject.prompt_encoder, subject.runtime(subject.device)
    count = 5 if subject.forward_flops(1, 0) < SMALL_FLOPS else 1

    def requests(number: int) -> list[dict[str, Any]]:
        drawn = [workloads(encoder.tokens, encoder.spec.window, CLIENTS * number + n) for n in range(CLIENTS)]
        return [
            r for n, draw in enumerate(drawn) for r in draw["short"] + (draw["stream"] * 2)[n : n + count]
        ]

    ours = ["-m", "zoo", "serve", subject.folder / ZOO, "--precision", device.dtype, "--runtime", runtime]
    commands = {ZOO: ours}
    commands |= {} if subject.peer_absent else {PEER: ["-c", peer.COMMAND, "serve", subject.folder / PEER]}
    first, *inputs = map(requests, range(rounds + 1))
    logger.info(f"Timing {subject.base.name}: serving")
    model = load(subject.folder / ZOO, device=device.name, precision=device.dtype, runtime=runtime)
    with ExitStack() as stack:
        jobs: dict[str, Any] = {
            name: partial(post_all, stack.enter_context(server(name, *command, "--device", device.name)))
            for name, command in commands.items()
        }
        jobs[IN_PYTHON] = model.decide_many
        for job in jobs.values():
            job(first[:CLIENTS])
        seconds = interleaved(jobs, inputs, warms_up=False)
    prompts = [prompt for sent in inputs for request in sent for prompt in model.prepare(request)[1]]
    flops = subject.answering_flops(sum(map(len, prompts)), inputs)
    return {
        "requests_a_second": {name: sum(map(len, inputs)) / sum(times) for name, times in seconds.items()},
        "share_of_matmul": flops / sum(seconds[ZOO]) / matmul_rate(device),
        "share_of_decide_many": ratio(seconds[IN_PYTHON], seconds[ZOO]),
        "speedup": ratio(seconds[PEER], seconds[ZOO]) if PEER in seconds else None,
    }


@contextmanager
def server(name: str, *arguments: Any) -> Iterator[int]:
    """Start Python with these arguments and a free port on loopback, and give the port once it answers."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    with python(f"the server of {name}", *arguments, "--host", HOST, "--port", port) as process:
        while not _is_up(port):
            if process.child.poll() is not None:
                raise process.stopped()
            time.sleep(0.1)
        yield port


def _is_up(port: int) -> bool:
    with closing(HTTPConnection(HOST, port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def post_all(port: int, requests: Sequence[dict[str, Any]]) -> None:
    """Have each client send its next request as soon as it has its last reply, on one connection.

    The clients share the server's cores. An HTTP library would take more of them than a small model does.
    """
    key, waiting = os.environ.get(KEY_VARIABLE), iter(requests)
    head = f"POST /v1/systemone HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {key}\r\n" if key else ""

    async def client() -> None:
        reader, writer = await asyncio.open_connection(HOST, port)
        with closing(writer):
            for body in map(json.dumps, waiting):
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
                headers = (await reader.readuntil(b"\r\n\r\n")).decode()
                reply = await reader.readexactly(int(re.findall(r"(?i)content-length: *(\d+)", headers)[0]))
                if (status := headers.split()[1]) != "200":
                    raise CheckError(f"a server answered {status}: {reply[:200]!r}")

    async def clients() -> None:
        try:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
        except (EOFError, ConnectionError) as error:
            raise CheckError(f"a server stopped answering: {error}") from None

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
        thread.submit(asyncio.run, clients()).result()
