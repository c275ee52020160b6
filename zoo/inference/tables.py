"""Scoring a table: the same rows and columns come out, with answers beside them."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import compress, count
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from zoo.chunking import chunks
from zoo.data.content import open_output, plain_data
from zoo.data.requests import Request
from zoo.data.tables.cells import as_written, name_key
from zoo.data.tables.frames import Data, Frame
from zoo.data.tables.labelled import InputReader, input_columns
from zoo.data.tables.questions_file import read_questions
from zoo.data.tables.reading import (
    check_options,
    first_object,
    format_of,
    input_format,
    open_table,
    with_folder_columns,
)
from zoo.data.tables.schema import Label, TableSchema
from zoo.data.tables.table import Record, Table
from zoo.data.tables.writing import Added, distinct_names, writer
from zoo.files import refuse_overwrite
from zoo.plugins.errors import InputError
from zoo.plugins.questions import Answer, Question
from zoo.progress import logger
from zoo.registry.datasets import Columns
from zoo.registry.fields import validated

if TYPE_CHECKING:
    from zoo.model.answers import Reply
    from zoo.model.spec import Spec

DECIMALS = 4
ERRORS_SHOWN = 20
SAY_EVERY_ROWS = 10_240
IN_MEMORY = Path("the data")

ColumnNames = str | int | Iterable[str | int]


class Model(Protocol):
    """What answering in batches needs of a `Decider`."""

    @property
    def name(self) -> str: ...
    @property
    def spec(self) -> "Spec": ...
    def begin_job(self, characters: int = 0, /) -> None: ...
    def prepare(self, raw: Any, /) -> Any: ...
    def reply(self, prepared: Sequence[Any], /) -> "list[Reply]": ...


def is_table(path: Path, spec: "Spec", columns: Columns | None) -> bool:
    """JSON holds requests, unless columns are named or it has the model's columns and no `state`."""
    if columns or input_format(path) not in ("json", "jsonl", None):
        return True
    keys = {name_key(key) for key in first_object(path)}
    inputs = [*spec.table.text, *spec.table.image] if spec.table else []
    return "state" not in keys and any(name_key(name) in keys for name in inputs)


@dataclass(frozen=True)
class AnswerColumn:
    """The three columns that answer one label: the answer, its probability, and whether it needs review."""

    name: str
    questions: dict[str, Question]
    """One question, or one for each tag."""
    values: list[Any]
    """The typed value of each option or tag."""
    spellings: list[str]
    tags: Label | None = None

    @classmethod
    def of_label(cls, name: str, label: Label) -> "AnswerColumn":
        questions = {
            key: one.question for key, one in TableSchema(labels={name: label}).question_labels.items()
        }
        return cls(name, questions, label.typed_values, label.values, label if label.type == "tags" else None)

    @classmethod
    def of_question(cls, name: str, question: Question) -> "AnswerColumn":
        spellings = ["no", "yes"] if question.type == "noul" else list(question.names)
        spellings = [*map(as_written, question.criteria)] if question.type == "score" else spellings
        values = Label.model_construct(type=question.type, values=spellings).typed_values
        return cls(name, {name: question}, values, spellings)

    @property
    def kind(self) -> Any:
        """The type of its answers."""
        kind = type(self.values[0])
        return kind if not self.tags else str if self.tags.separator else list[kind]  # type: ignore[valid-type]

    def cells(self, answers: Mapping[str, Answer], as_text: bool) -> list[Any]:
        """Tags are as sure as the least sure of them, and need review if any does."""
        asked = [answers[name] for name in self.questions]
        odds = [answer.distribution for answer in asked]
        if self.tags:
            picks = [int(answer.value) for answer in asked]
            value: Any = list(compress(self.values, picks))
            if self.tags.separator:
                value = self.tags.separator.join(compress(self.spellings, picks)) or self.tags.none[0]
        else:
            picks = [odds[0].index(max(odds[0]))]
            value = (self.spellings if as_text else self.values)[picks[0]]
        probability = min(options[pick] for options, pick in zip(odds, picks, strict=True))
        return [value, round(probability, DECIMALS), any(answer.needs_review for answer in asked)]


def _answer_columns(model: Model, questions: Mapping[str, Any] | str | None) -> list[AnswerColumn]:
    """The answer columns for the given questions or questions file, or else for the model's own."""
    if not isinstance(questions, Mapping):
        schema = model.spec.table or TableSchema()
        if labels := read_questions(Path(questions)) if questions else schema.labels:
            return [AnswerColumn.of_label(name, label) for name, label in labels.items()]
        if not (questions := model.spec.questions):
            raise InputError(
                f"{model.name} has no questions of its own; give a file of them with --questions"
            )
    parsed = Request.parse({"state": "", "questions": questions}).questions
    return [AnswerColumn.of_question(name, question) for name, question in parsed.items()]


def _inputs(model: Model, columns: Columns) -> tuple[list[str], list[str]]:
    text, image = input_columns(columns, model.spec.table or TableSchema())
    if not text and not image:
        raise InputError(f"{model.name} was not trained on a table, so name the columns to read with --text")
    return text, image


class TableScorer:
    """One model on one table."""

    def __init__(self, model: Model, table: Table, shown: InputReader, questions: Any) -> None:
        self.model, self.table, self.shown = model, table, shown
        self.columns = _answer_columns(model, questions)
        self.questions = {
            name: question for column in self.columns for name, question in column.questions.items()
        }
        self.tags = TableSchema(labels={column.name: column.tags for column in self.columns if column.tags})
        self.rows = self.refused = 0

    @property
    def added(self) -> Added:
        """The new columns. A name that the table already has gets a number."""
        wanted: list[tuple[str, Any]] = []
        for column in self.columns:
            wanted += [(f"{column.name}_answer", column.kind), (f"{column.name}_probability", float)]
            wanted += [(f"{column.name}_needs_review", bool)]
        taken, added = {name_key(name) for name in self.table.header}, {}
        for stem, kind in [*wanted, ("error", str)]:
            names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
            name = next(name for name in names if name_key(name) not in taken)
            taken.add(name_key(name))
            added[name] = kind
        return added

    def _prepared(self, record: Record) -> Any:
        """The record's request, ready to answer, or the reason why it cannot be."""
        try:
            state, images = self.shown(record)
            if not state and not images:
                raise InputError("the row has no text")
            return self.model.prepare(Request(state, self.questions, images))
        except InputError as error:
            self.refused += 1
            if self.refused <= ERRORS_SHOWN:
                logger.error(f"error: {self.table.where(record)}: {error}")
            return str(error)

    def batches(self, records: Iterable[Record]) -> Iterator[list[tuple[Record, Any]]]:
        """Each record with its answers by question, or with its error, a batch at a time."""
        for batch in chunks(records):
            outcomes = [self._prepared(record) for record in batch]
            replies = iter(
                self.model.reply([outcome for outcome in outcomes if not isinstance(outcome, str)])
            )
            self.rows += len(batch)
            if self.rows % SAY_EVERY_ROWS == 0:
                logger.info(f"Scored {self.rows:,} rows")
            yield [
                (record, outcome if isinstance(outcome, str) else next(replies).answers)
                for record, outcome in zip(batch, outcomes, strict=True)
            ]

    def cells(self, outcome: Any, as_text: bool = False) -> list[Any]:
        """The cells of the new columns. `as_text` spells each answer as the training table did."""
        if isinstance(outcome, str):
            return [*[None, None, True] * len(self.columns), outcome]
        self.tags.keep_one_tag(outcome)
        return [*(cell for column in self.columns for cell in column.cells(outcome, as_text)), None]

    @contextmanager
    def output(self, out: Path | None) -> Iterator[Any]:
        """A function that writes a batch to a file, or to standard output."""
        table, kind = self.table, output_format(out, self.table)
        style = table.style if out else replace(table.style, has_mark=False)
        if kind != format_of(table.path) and (out or kind != "csv"):
            style = replace(style, delimiter="\t" if kind == "tsv" else ",", has_decimal_commas=False)
        elif out and out.suffix.lower() == ".csv" and table.path.suffix.lower() == ".txt":
            style = replace(style, delimiter=style.delimiter.replace("\t", ","))
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(open_output(out)) if out else sys.stdout.buffer
            write = stack.enter_context(writer(file, kind, table, self.added, style))
            as_text = kind in ("csv", "tsv")
            yield lambda batch: write(
                [[*record.cells, *self.cells(outcome, as_text)] for record, outcome in batch]
            )


def output_format(out: Path | None, table: Table) -> str:
    """The format that the file's name tells. Standard output gets text: the input's own kind, or else CSV."""
    if out is None or (out.exists() and not out.is_file() and not out.is_dir()):
        return str(kind) if (kind := input_format(table.path)) in ("tsv", "json", "jsonl") else "csv"
    if (kind := format_of(out)) in (None, "workbook") or out.suffix.lower() == ".xlsm":
        raise InputError(f"{out}: --out takes a .csv, .tsv, .xlsx, .parquet, .json or .jsonl file")
    return str(kind)


def _file_scorer(model: Model, path: Path, columns: Columns, questions: Any) -> TableScorer:
    check_options([path], columns)
    text, image = _inputs(model, columns := with_folder_columns(path, columns))
    known = model.spec.table or TableSchema()
    table = open_table(path, [*text, *image], columns, known)
    return TableScorer(model, table, InputReader(table, text, image, known), questions)


def _write_all(scorer: TableScorer, out: Path | None) -> dict[str, int]:
    with scorer.output(out) as write:
        for batch in scorer.batches(scorer.table.records()):
            write(batch)
    return {"rows": scorer.rows, "refused": scorer.refused}


def decide_file(model: Model, path: Path, out: Path | None, columns: Columns | None = None) -> dict[str, int]:
    """Score a file a batch at a time, and count the `rows`, and those `refused`, which get an error cell."""
    columns = columns or Columns()
    return _write_all(_file_scorer(model, path, columns, columns.questions), out)


def _frame_scorer(model: Model, frame: Frame, columns: Columns, questions: Any) -> TableScorer:
    check_options([IN_MEMORY], columns)
    table, known = frame.table(IN_MEMORY), model.spec.table or TableSchema()
    if frame.is_texts and not columns.text and not columns.image:
        role = "image" if known.image and not known.text else "text"
        columns = columns.model_copy(update={role: table.header[:1]})
        if (
            frame.records is not None
        ):  # a list has no column's name, so each text is a state as `decide` takes one
            known = TableSchema()
    return TableScorer(model, table, InputReader(table, *_inputs(model, columns), known), questions)


def decide_table(
    model: Model,
    data: Data,
    *,
    text: ColumnNames | None = None,
    image: ColumnNames | None = None,
    questions: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """The work of `Decider.decide_table`, which explains the arguments."""
    keys = {"text": text, "image": image, "sheet": sheet, "encoding": encoding}
    columns = validated(Columns, {key: value for key, value in keys.items() if value is not None})
    asked = os.fspath(questions) if isinstance(questions, os.PathLike) else questions
    target = None if out is None else Path(out).expanduser()
    if isinstance(data, str | os.PathLike):
        if not os.path.lexists(path := Path(data).expanduser()):
            raise InputError(f"{path!s:.200}: no such file or folder; to score texts, put them in a list")
        refuse_overwrite(target, path, asked if isinstance(asked, str) else None)
        scorer = _file_scorer(model, path, columns, asked)
        if target:
            _write_all(scorer, target)
            return target
        names = [*distinct_names(scorer.table.header), *scorer.added]
        return [
            dict(zip(names, [*record.cells, *scorer.cells(outcome)], strict=True))
            for batch in scorer.batches(scorer.table.records())
            for record, outcome in batch
        ]
    frame, rows = Frame.of(data), []
    if frame.records == []:
        return []
    scorer = _frame_scorer(model, frame, columns, asked)
    with ExitStack() as stack:
        write = stack.enter_context(scorer.output(target)) if target else None
        for batch in scorer.batches(scorer.table.source()):  # blank rows too, so that the index fits
            rows += [scorer.cells(outcome) for _, outcome in batch]
            if write:
                write(
                    [(record._replace(cells=plain_data(record.cells)), outcome) for record, outcome in batch]
                )
    return frame.with_columns(scorer.added, rows)
