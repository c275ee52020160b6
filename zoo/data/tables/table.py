"""A table of any format: its header, and its records one at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from zoo.data.tables.cells import as_written, name_key, spelling
from zoo.plugins.errors import InputError, unknown

HEADER_WITHIN = 50
"""The header is looked for among this many rows that are not empty."""


class Record(NamedTuple):
    line: int
    cells: list[Any]
    fault: str | None = None
    """Why the cells cannot be trusted."""

    @property
    def is_empty(self) -> bool:
        return not any(as_written(cell).strip() for cell in self.cells)


Source = Callable[[], Generator[Record, None, None]]
"""Gives every record, the header and any title included, from the start."""


@dataclass(frozen=True)
class Style:
    """How a text table is written. The default is what spreadsheets open rightly."""

    delimiter: str = ","
    has_mark: bool = True
    newline: str = "\r\n"
    has_decimal_commas: bool = False


@dataclass
class Table:
    path: Path
    head: Record
    source: Source
    unit: str = "line"
    style: Style = field(default_factory=Style)
    schema: Any = None
    """A Parquet file's types."""

    @property
    def header(self) -> list[str]:
        return [as_written(cell) for cell in self.head.cells]

    def where(self, record: Record) -> str:
        return f"{self.path}, {self.unit} {record.line}"

    def matches(self, name: str) -> list[int]:
        """The columns of this name: those spelt just so, if any are."""
        exact = [index for index, own in enumerate(self.header) if spelling(own) == spelling(name)]
        return exact or [index for index, own in enumerate(self.header) if name_key(own) == name_key(name)]

    def column(self, name: str) -> int:
        if len(found := self.matches(name)) > 1:
            places = " and ".join(str(index + 1) for index in found)
            raise InputError(f"{self.path}: columns {places} are both called {name!r}; rename one")
        if not found:
            raise InputError(
                f"{self.path}: {unknown('column', name, filter(None, map(spelling, self.header)))}"
            )
        return found[0]

    def records(self) -> Iterator[Record]:
        """Those below the header, each as wide as it. Empty rows, and repeats of the header, are passed over."""
        width, names = len(self.head.cells), [spelling(cell) for cell in self.head.cells]
        for record in self.source():
            if record.line <= self.head.line or (record.is_empty and not record.fault):
                continue
            cells, fault = [*record.cells[:width], *[None] * (width - len(record.cells))], record.fault
            if width > 1 and all(spelling(cell) == name for cell, name in zip(cells, names, strict=True)):
                continue
            if self.unit == "line" and not Record(0, record.cells[width:]).is_empty:
                delimiter = self.style.delimiter
                cells[-1] = delimiter.join(record.cells[width - 1 :])
                fault = (
                    f"{len(record.cells)} cells stand under {width} column names; "
                    f"put quotes around any text that holds {delimiter!r}"
                )
            yield Record(record.line, cells, fault)


def first_records(source: Source) -> list[Record]:
    with closing(source()) as records:
        return list(islice((record for record in records if not record.is_empty), HEADER_WITHIN))


def names_found(record: Record, wanted: Iterable[str]) -> int:
    return len({name_key(name) for name in wanted} & {name_key(cell) for cell in record.cells})


def likeliest_header(records: Sequence[Record], wanted: Sequence[str]) -> Record:
    """The first row that names the most wanted columns. If none names any, the first of the fullest."""

    def merit(record: Record) -> tuple[int, int]:
        found = names_found(record, wanted)
        return found, 0 if found else sum(bool(spelling(cell)) for cell in record.cells)

    return max(records, key=merit)
