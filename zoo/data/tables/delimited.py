"""CSV and TSV files. The delimiter is the one under which a row names the wanted columns."""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from zoo.data.content import GZIP_ERRORS, MAX_LINE_BYTES, open_binary
from zoo.data.tables.table import Record, Style, Table, first_records, likeliest_header, names_found
from zoo.plugins.errors import InputError

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 4 << 20
DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})")


def _parsed(file: Iterator[str], delimiter: str, is_spaced: bool) -> Iterator[Record]:
    """A broken record costs its first line only: what an open quote swallowed is read again."""
    waiting: deque[str] = deque()
    taken: list[str] = []

    def take() -> str:
        taken.append(waiting.popleft() if waiting else next(file))
        return taken[-1]

    line = 1
    while True:
        try:
            for cells in csv.reader(
                iter(take, ""), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
            ):
                yield Record(line, cells)
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            cause = f"a quoted cell does not end properly ({error}); a quote inside one is written twice"
            if len(taken) == 1 and "field limit" in str(error):
                cause = f"a cell is longer than the limit of {MAX_CELL_CHARACTERS:,} characters"
            yield Record(line, taken[0].rstrip("\r\n").split(delimiter), cause)
            line += 1
            waiting.extendleft(reversed(taken[1:]))
            taken.clear()


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), ""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise InputError(f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        yield line


def _records(path: Path, delimiter: str, is_spaced: bool = False) -> Generator[Record, None, None]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with io.TextIOWrapper(open_binary(path), encoding="utf-8-sig", newline="") as file:
        try:
            yield from _parsed(_lines(file, path), delimiter, is_spaced)
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.start + 10]
            raise InputError(f"{path}: not UTF-8 text, near {repr(near)[1:]}; save it as CSV UTF-8") from None
        except GZIP_ERRORS as error:
            raise InputError(f"{path}: {error}") from None


def open_delimited(path: Path, wanted: Sequence[str], usual: str) -> Table:
    samples = {own: first_records(partial(_records, path, own)) for own in dict.fromkeys(usual + DELIMITERS)}
    if not all(samples.values()):
        raise InputError(f"{path} is empty")
    heads = {own: likeliest_header(records, wanted) for own, records in samples.items()}

    def merit(delimiter: str) -> tuple[int, int]:
        """With one column the header tells nothing, so the delimiter that divides no row is taken."""
        head = heads[delimiter]
        fitting = sum(not own.fault and len(own.cells) == len(head.cells) for own in samples[delimiter])
        found = names_found(head, wanted)
        return found, fitting if found else fitting * (len(head.cells) > 1)

    delimiter = max(heads, key=merit)
    head = heads[delimiter]
    is_spaced = len(head.cells) > 1 and all(cell.startswith(" ") for cell in head.cells[1:])
    source = partial(_records, path, delimiter, is_spaced)
    records = first_records(source)
    with open_binary(path) as file:
        start = file.readline(1 << 16)
    style = Style(
        delimiter,
        has_mark=start.startswith(codecs.BOM_UTF8),
        newline="\r\n" if start.endswith(b"\r\n") else "\n",
        has_decimal_commas=delimiter != ","
        and any(DECIMAL_COMMA.fullmatch(cell) for record in records for cell in record.cells),
    )
    return Table(path, likeliest_header(records, wanted), source, style=style)
