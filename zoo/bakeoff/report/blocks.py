"""What a report is made of, in either format. Every string is plain text, and is escaped when rendered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zoo.chart import Chart


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Figure:
    title: str
    chart: Chart
    legend: Sequence[tuple[str, str]] = ()
    """Names, each with its colour."""


@dataclass(frozen=True)
class Confusions:
    title: str
    table: Table
    is_matrix: bool
    """Else it lists the commonest pairs."""


@dataclass(frozen=True)
class Mistake:
    where: str
    state: str
    question: str
    said: str
    probability: str
    truth: str


@dataclass(frozen=True)
class Part:
    """A paragraph, and what it introduces."""

    note: str = ""
    table: Table | None = None
    figures: Sequence[Figure] = ()
    confusions: Sequence[Confusions] = ()
    mistakes: Sequence[Mistake] = ()
    terms: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Document:
    title: str
    headline: list[str]
    alarms: list[str]
    details: list[str]
    candidate: str | None
    sections: dict[str, list[Part]]
