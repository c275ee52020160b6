"""Writing a table a batch at a time. Text never becomes a formula."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, repeat
from types import SimpleNamespace
from typing import IO, Any

from zoo.data.tables.cells import as_written
from zoo.data.tables.table import Style, Table
from zoo.plugins.errors import InputError, require_extra

Write = Callable[[Sequence[Sequence[Any]]], None]
Added = dict[str, Any]
"""The new columns, each with the type of its cells, such as `float` or `list[str]`."""

FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]\s*\S|[\t\r]")
SIGNED_NUMBER = re.compile(r"\s*[+-][\d.,]+([eE][+-]?\d+)?%?\s*")
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
MAX_SHEET_ROWS, MAX_SHEET_CHARACTERS, MAX_SHEET_DIGITS = 1_048_576, 32_767, 15


def _encodable(cell: Any) -> str:
    return as_written(cell).encode(errors="backslashreplace").decode()


def harmless(text: str) -> str:
    """With an apostrophe before anything that a spreadsheet would run. A signed number is left alone."""
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def distinct_names(header: Sequence[str]) -> list[str]:
    """The header with no name empty or repeated, for the formats whose columns are known by name alone."""
    names: list[str] = []
    for number, name in enumerate(header, 1):
        names.append(f"{name or 'column'}_{number}" if not name or name in names else name)
    return names


@contextmanager
def _delimited(file: IO[bytes], header: list[str], style: Style) -> Iterator[Write]:
    def written(cell: Any) -> str:
        if isinstance(cell, float) and style.has_decimal_commas:
            return as_written(cell).replace(".", ",")
        return harmless(as_written(cell))

    def write(rows: Sequence[Sequence[Any]]) -> None:
        lines: list[str] = []
        # With both line-ending characters named, a cell that holds either is quoted.
        to_lines = csv.writer(
            SimpleNamespace(write=lines.append), delimiter=style.delimiter, lineterminator="\r\n"
        )
        to_lines.writerows(map(written, row) for row in rows)
        text = "".join(line.removesuffix("\r\n") + style.newline for line in lines)
        file.write(text.encode(errors="backslashreplace"))

    file.write("\ufeff".encode() if style.has_mark else b"")
    write([header])
    yield write


@contextmanager
def _objects(file: IO[bytes], header: list[str], as_array: bool) -> Iterator[Write]:
    names, before = distinct_names(header), chain(["[\n"], repeat(",\n"))

    def write(rows: Sequence[Sequence[Any]]) -> None:
        for row in rows:
            cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row)
            line = json.dumps(dict(zip(names, cells, strict=True)), ensure_ascii=False, default=as_written)
            file.write((next(before) + line if as_array else f"{line}\n").encode(errors="backslashreplace"))

    yield write
    if as_array:
        file.write(b"[]\n" if next(before) == "[\n" else b"\n]\n")


@contextmanager
def _workbook(file: IO[bytes], header: list[str]) -> Iterator[Write]:
    openpyxl = require_extra("openpyxl", "writing a workbook", "tables")
    book = openpyxl.Workbook(write_only=True)
    sheet, count = book.create_sheet("scored"), 0

    def cell_for(value: Any) -> Any:
        is_long_id = isinstance(value, int) and abs(value) >= 10**MAX_SHEET_DIGITS
        is_native = isinstance(value, int | float | Decimal | date | time | timedelta | None)
        if is_native and not is_long_id and not getattr(value, "tzinfo", None):
            return value
        text = NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _encodable(value))
        if len(text) > MAX_SHEET_CHARACTERS:
            raise InputError(f"row {count} has a text too long for a workbook's cell; write a .csv file")
        cell = openpyxl.cell.WriteOnlyCell(sheet, text)
        cell.data_type, cell.quotePrefix = "s", bool(FORMULA.match(text))
        return cell

    def write(rows: Sequence[Sequence[Any]]) -> None:
        nonlocal count
        for row in rows:
            if (count := count + 1) > MAX_SHEET_ROWS:
                raise InputError(f"a workbook holds at most {MAX_SHEET_ROWS:,} rows; write a .csv file")
            sheet.append([cell_for(value) for value in row])

    try:
        write([header])
        yield write
    finally:
        sheet.close()
    book.save(file)


def arrow_type(arrow: Any, kind: Any) -> Any:
    """The type that the module `arrow` has for an added column."""
    types = {str: arrow.string(), float: arrow.float64(), int: arrow.int64(), bool: arrow.bool_()}
    return types.get(kind) or arrow.list_(types[kind.__args__[0]])


@contextmanager
def _parquet(file: IO[bytes], table: Table, added: Added) -> Iterator[Write]:
    """Columns from a Parquet file keep their types; those from any other are text."""
    parquet, arrow = (
        require_extra(name, "writing Parquet", "tables") for name in ("pyarrow.parquet", "pyarrow")
    )
    kept = table.schema or [(name, arrow.string()) for name in distinct_names(table.header)]
    schema = arrow.schema([*kept, *((name, arrow_type(arrow, kind)) for name, kind in added.items())])

    def column(cells: Sequence[Any], kind: Any) -> Any:
        is_text = kind == arrow.string()
        return arrow.array(
            [_encodable(cell) if is_text and cell is not None else cell for cell in cells], kind
        )

    with parquet.ParquetWriter(file, schema) as writer:
        yield lambda rows: writer.write_batch(
            arrow.record_batch(list(map(column, zip(*rows, strict=True), schema.types)), schema=schema)
        )


@contextmanager
def writer(file: IO[bytes], kind: str, table: Table, added: Added, style: Style) -> Iterator[Write]:
    """A function that writes rows which have the columns of `table`, then the `added` ones."""
    header = [*table.header, *added]
    if kind == "parquet":
        opened = _parquet(file, table, added)
    elif kind == "xlsx":
        opened = _workbook(file, header)
    else:
        opened = (
            _objects(file, header, kind == "json")
            if kind in ("json", "jsonl")
            else _delimited(file, header, style)
        )
    with opened as write:
        yield write
