"""`zoo data`: looking at, building and cleaning rows."""

import sys
from typing import Annotated

import typer

from zoo.cli.common import DataArgument

app = typer.Typer(help="Look at, build and clean labelled rows.", no_args_is_help=True)


@app.command()
def show(
    data: DataArgument,
    split: Annotated[
        str | None, typer.Option(help="Only this split of a dataset. By default, its first.")
    ] = None,
) -> None:
    """Print the rows as they are understood, one JSON row a line."""
    from zoo.data.content import json_line
    from zoo.data.datasets import read_dataset
    from zoo.plugins.errors import unknown
    from zoo.registry import read_registry

    splits = read_dataset(data, read_registry())
    if split and split not in splits:
        raise unknown("split", split, splits)
    for row in splits[split or next(iter(splits))]:
        sys.stdout.buffer.write(json_line(row.dump()).encode())
