"""Answering a stream of JSON Lines requests."""

import json
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import IO, Any

from zoo.data.content import json_line, numbered_lines, parse_object
from zoo.data.images import as_source
from zoo.data.tables.reading import input_format, objects_in
from zoo.inference.tables import Model
from zoo.plugins.errors import InputError, error_context
from zoo.progress import logger

LINES_AHEAD = 256


def _ready_lines(source: IO[bytes], name: str) -> Iterator[list[tuple[str, bytes]]]:
    """Batches of the lines that have arrived: whoever writes to a pipe may be waiting for the answers."""
    arrived: Queue[tuple[str, bytes] | Exception | None] = Queue(LINES_AHEAD)

    def read() -> None:
        try:
            for line in numbered_lines(source, name):
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    Thread(target=read, daemon=True).start()
    while True:
        items = [arrived.get()]
        items += [arrived.get() for _ in range(arrived.qsize())]
        yield [item for item in items if isinstance(item, tuple)]
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return


def _with_paths(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """As in a file of rows, an image's path starts from the file's own folder."""
    images = request.get("images")
    if not images:
        return request
    return request | {
        "images": [as_source(image, folder) for image in (images if isinstance(images, list) else [images])]
    }


def as_lines(path: Path | None, source: IO[bytes]) -> IO[bytes]:
    """The requests of an open file, one a line, even if it holds them in one JSON document."""
    if path and input_format(path) == "json":
        return BytesIO("".join(json.dumps(request) + "\n" for _, request, _ in objects_in(path)).encode())
    return source


def answer_lines(decider: Model, source: IO[bytes], name: str, sink: IO[bytes]) -> int:
    """Write one line for each request, and return how many were refused."""
    refused = 0
    for batch in _ready_lines(source, name):
        decider.begin_job()
        outcomes: list[Any] = []
        for where, line in batch:
            try:
                with error_context(where):
                    outcomes.append(decider.prepare(_with_paths(parse_object(line), Path(name).parent)))
            except InputError as error:
                logger.error(f"error: {error}")
                outcomes.append(error)
                refused += 1
        replies = iter(
            decider.reply([outcome for outcome in outcomes if not isinstance(outcome, InputError)])
        )
        for outcome in outcomes:
            result = (
                {"error": str(outcome)} if isinstance(outcome, InputError) else next(replies).model_dump()
            )
            sink.write(json_line(result).encode(errors="backslashreplace"))
        sink.flush()
    return refused
