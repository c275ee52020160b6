"""The function behind `zoo serve`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from zoo.data.arguments import StrPath, public
from zoo.plugins.errors import InputError
from zoo.serving.settings import MB, Limits


class ServeResult(TypedDict):
    """The result of `serve`, once the server has stopped."""

    abandoned_work: bool
    """Whether a thread is still busy with a request that was given up."""


@public
def serve(
    models: StrPath | Sequence[StrPath],
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    no_key: bool = False,
    max_queue: int = Limits.queue,
    max_body_mb: int = Limits.body_bytes // MB,
    max_text_mb: int = Limits.text_bytes // MB,
    max_questions: int = Limits.questions,
    max_images: int = Limits.images,
    device: str | None = None,
    precision: str = "auto",
    runtime: str = "auto",
) -> ServeResult:
    """Answer `POST /v1/systemone` over HTTP, until SIGTERM or Ctrl-C.

    The server also answers batches and OpenAI's `POST /v1/decisions`, and describes itself at `/openapi.json`.
    It runs its own event loop, so call it from a script and not from a notebook's cell.

    Args:
        models: One model or several, each a name, a package or a Hub id. The first is the default.
            When a name moves to another model the server follows it; `name@digest` stays.
        port: The port to listen on. 0 takes any free one.
        host: The address to listen on. Any but loopback needs a key in `ZOO_API_KEY`.
        no_key: Whether to allow any host without a key.
        max_queue: The most requests at once. Further ones get the status 429.
        max_body_mb, max_text_mb: The largest request after decompression, with and without its images.
        max_questions, max_images: The most questions and images in a request.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16`, `fp16` or, on a CPU, `int8`.
        runtime: `auto`, `torch`, `onnx`, `openvino`, or a plugin's runtime.
    """
    from zoo.serving.server import Server

    if not (names := [models] if isinstance(models, str | Path) else models):
        raise InputError("give at least one model to serve")
    if min(max_queue, max_body_mb, max_text_mb, max_questions, max_images + 1) < 1:
        raise InputError("each limit must be at least 1, but for `max_images`, which may be 0")
    limits = Limits(max_queue, max_body_mb * MB, max_text_mb * MB, max_questions, max_images)
    server = Server(
        names,
        host=host,
        port=port,
        limits=limits,
        no_key=no_key,
        device=device,
        precision=precision,
        runtime=runtime,
    )
    return {"abandoned_work": server.run()}
