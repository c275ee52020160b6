"""The `zoo` command: a thin skin. Commands import what they need when they run, so help stays quick."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from zoo.cli import (
    bench,
    cleaning,
    data,
    doctor,
    models,
    plugins,
    ranking,
    refining,
    registry,
    serving,
    sharing,
    training,
)
from zoo.cli.completion import complete_names
from zoo.plugins.errors import CheckError, ZooError, explaining_lite, first_line, is_out_of_room
from zoo.progress import logger, use_standard_error

app = typer.Typer(
    help="Train decision models on any base, compare them fairly, and load them by name.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (training, ranking, refining, models, sharing, serving, registry, bench, doctor, cleaning):
    app.add_typer(commands.app)
app.add_typer(data.app, name="data")
app.add_typer(plugins.app, name="plugin")
complete_names(app)
atexit.register(gc.freeze)  # or Python searches every library's objects for cycles before it exits


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_room(error):
            raise
        cause = first_line(error)
        raise CheckError(
            f"no room to write: {cause}. What was finished is kept. "
            "Free some space, as with `zoo clean`, and run the same command again"
        ) from None


def main() -> None:
    use_standard_error()
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # redirected on Windows, it has an encoding that lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _naming_a_full_disk(), explaining_lite("this"):
            app(prog_name="zoo")
    except ZooError as error:
        logger.error(f"error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        logger.error(f"error: {place}{error.strerror or error}")
        sys.exit(2 if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError) else 1)
