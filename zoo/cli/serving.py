"""The command that serves models over HTTP."""

import os
from typing import Annotated

import typer

import zoo
from zoo.cli.common import DeviceOption, Precision, Runtime
from zoo.serving.settings import KEY_VARIABLE, MB, Limits

app = typer.Typer()


@app.command()
def serve(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL", help="Names, packages or Hub ids. The first is the default."),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help=f"Any but loopback needs a key in {KEY_VARIABLE}.")] = "127.0.0.1",
    no_key: Annotated[bool, typer.Option("--no-key", help="Allow any host without a key.")] = False,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests at once; more get 429.")] = Limits.queue,
    max_body_mb: Annotated[int, typer.Option(min=1, help="After decompression.")] = Limits.body_bytes // MB,
    max_text_mb: Annotated[int, typer.Option(min=1, help="Without images.")] = Limits.text_bytes // MB,
    max_questions: Annotated[
        int, typer.Option(min=1, max=Limits.questions, help="In a request.")
    ] = Limits.questions,
    max_images: Annotated[int, typer.Option(min=0, max=Limits.images, help="In a request.")] = Limits.images,
    device: DeviceOption = None,
    precision: Precision = "auto",
    runtime: Runtime = "auto",
) -> None:
    """Answer POST /v1/systemone and /v1/decisions, until SIGTERM or Ctrl-C. /openapi.json lists every route."""
    result = zoo.serve(
        models,
        host=host,
        port=port,
        max_queue=max_queue,
        max_body_mb=max_body_mb,
        max_text_mb=max_text_mb,
        max_questions=max_questions,
        max_images=max_images,
        no_key=no_key,
        device=device,
        precision=precision,
        runtime=runtime,
    )
    if result["abandoned_work"]:
        os._exit(0)  # Python's own exit would wait for the abandoned work, or abort in the middle of it
