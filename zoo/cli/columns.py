"""The options that say what a table's columns are for."""

from typing import Annotated, Any

import typer


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


Text = Annotated[str | None, _option("--text", "COLS", "A table's text columns, with commas between.")]
Label = Annotated[str | None, _option("--label", "COLS", "Its label columns: each becomes a question.")]
Image = Annotated[str | None, _option("--image", "COLS", "Its columns of image paths.")]
Id = Annotated[str | None, _option("--id", "COL", "Its column of ids, if that is not called id.")]
Group = Annotated[str | None, _option("--group", "COL", "Keep rows with the same value here in one split.")]
Time = Annotated[str | None, _option("--time", "COL", "Hold out the newest rows, by this column.")]
Sheet = Annotated[str | None, _option("--sheet", "NAME", "The sheet of a workbook.")]
Questions = Annotated[str | None, _option("--questions", "FILE", "A questions file to read the labels by.")]
