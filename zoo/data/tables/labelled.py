"""Labelled tables as rows: one for each record and question."""

import io
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from zoo.data.content import check_content
from zoo.data.images import read_image
from zoo.data.requests import MAX_QUESTIONS
from zoo.data.rows import Row
from zoo.data.tables.cells import MISSING, label_key, name_key, number, spelling, text_of
from zoo.data.tables.inference import infer
from zoo.data.tables.questions_file import read_questions
from zoo.data.tables.reading import check_options, needs_columns, open_table, with_folder_columns
from zoo.data.tables.schema import Label, TableSchema
from zoo.data.tables.table import Record, Table
from zoo.data.tables.times import read_times
from zoo.files import is_file
from zoo.plugins.errors import InputError, error_context, unknown
from zoo.plugins.questions import Question
from zoo.progress import logger
from zoo.registry.datasets import Columns
from zoo.store import stored_image

TOTALS = ("total", "totals", "grand total", "sum")
QUESTIONS_FILE = "a questions file, which `zoo data check --write-questions FILE` writes"
SETTLE = f"Correct the cell, or list it under `values`, `same` or `blank` in {QUESTIONS_FILE}"


def image_in(cell: Any, folder: Path) -> Any:
    """A cell's image: a path from the table's folder, the bytes of a file, a PIL image, or None."""
    if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:  # as `datasets` stores one
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes) or hasattr(cell, "getexif"):
        return cell
    if not (text := str(cell) if isinstance(cell, Path) else text_of(cell)):
        return None
    paths = [folder / name for name in (text.replace("\\", "/"), str(cell))]
    if not (found := next(filter(is_file, paths), None)):
        raise InputError(f"the image {paths[0]} is missing")
    return found


def image_file(image: Any) -> Path:
    """A row names its images by path, so one that a table holds itself goes to the store of images."""
    if not isinstance(image, Path | bytes):
        read_image(image).save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    return image if isinstance(image, Path) else Path(stored_image(image))


def _report_sources(sources: dict[str, str | None], trained_on: Sequence[str]) -> None:
    """Say how the text columns that fill a state differ from those that the model was trained on."""
    for name in trained_on if sources else ():
        if (source := sources.get(name)) is None:
            logger.warning(f"No column is read as the model's {name!r}, so its answers may be worse")
        elif name_key(source) != name_key(name) and len(trained_on) > 1:
            logger.info(f"The column {source!r} is read as the model's {name!r}")


class InputReader:
    """Reads what a model is shown of each record. The state's keys and their order are the `known` schema's."""

    def __init__(self, table: Table, text: Sequence[str], image: Sequence[str], known: TableSchema) -> None:
        places = {table.name_of(name): table.column(name) for name in text}
        sources = known.text_sources(list(places)) if places else {}
        _report_sources(sources, known.text)
        self.schema = TableSchema(text=list(sources), image=[table.name_of(name) for name in image])
        self.text = [None if source is None else places[source] for source in sources.values()]
        self.image, self.folder = [table.column(name) for name in image], table.folder

    def has_input(self, record: Record) -> bool:
        places = (place for place in (*self.text, *self.image) if place is not None)
        return not record.fault and any(text_of(record.cells[place]) for place in places)

    def __call__(self, record: Record) -> tuple[Any, tuple[Any, ...]]:
        """The state and the images."""
        if record.fault:
            raise InputError(record.fault)
        state = self.schema.state([None if place is None else record.cells[place] for place in self.text])
        check_content(state)
        images = (image_in(record.cells[place], self.folder) for place in self.image)
        return state, tuple(image for image in images if image is not None)


def input_columns(columns: Columns, known: TableSchema) -> tuple[list[str], list[str]]:
    """The text and image columns to read: those that are named, or else a model's own."""
    return columns.text or known.text, columns.image or known.image


def _without_total(table: Table) -> list[Record]:
    """The records, but for a last one of sums: its amounts would become labels."""
    records = list(table.records())
    first, *others = [text for record in records[-1:] for text in map(spelling, record.cells) if text] or [""]
    if label_key(first).rstrip(":") in TOTALS and others and all(number(text) is not None for text in others):
        logger.info(f"Left out {table.where(records.pop())}: it is a row of totals")
    return records


def _class_name(cell: Any, names: list[str]) -> Any:
    """The name of a numbered class, or those of a list of them. `datasets` stores a missing label as -1."""
    if isinstance(cell, list):
        return [_class_name(item, names) for item in cell]
    return None if cell == -1 else names[cell] if cell in range(len(names)) else cell


class Answer(NamedTuple):
    """What a cell says to one question: the fields of a `Row`."""

    family: str
    question: Question
    gold: int
    unlisted: str | None = None


@dataclass
class Labelled:
    """Several tables that share their columns, such as a training and a test file, and so their questions."""

    paths: Sequence[Path]
    columns: Columns
    known: TableSchema | None = None
    """The schema of an existing model. It gives whatever `columns` leaves out."""
    held_out: Collection[Path] = ()
    """The paths that are only evaluated. Their labels give no options, unless there are no others."""

    def __post_init__(self) -> None:
        check_options(self.paths, self.columns)
        columns, known = with_folder_columns(self.paths[0], self.columns), self.known or TableSchema()
        self.given = read_questions(Path(columns.questions)) if columns.questions else known.labels
        text, image = input_columns(columns, known)
        self.names = columns.label or list(self.given)
        if not self.names or not (text or image):
            raise needs_columns(self.paths[0], columns)
        keys = Counter(name_key(name) for name in (*text, *image, *self.names))
        if twice := [name for name in (*self.names, *text, *image) if keys[name_key(name)] > 1]:
            raise InputError(
                f"the column {twice[0]!r} is named twice among the text, image and label columns"
            )
        wanted = [*text, *image, *filter(None, (columns.id, columns.group, columns.time))]
        if self.known and not columns.label:  # a model is scored on those of its questions that are labelled
            present = open_table(self.paths[0], wanted, columns, known)
            self.names = [name for name in self.names if present.matches(name)] or self.names
        self.tables = {path: open_table(path, [*wanted, *self.names], columns, known) for path in self.paths}
        self.inputs = {path: InputReader(table, text, image, known) for path, table in self.tables.items()}
        self.records = {path: _without_total(table) for path, table in self.tables.items()}
        for path, name in product(self.paths, self.names):
            self._name_classes(path, name)
        self.first = self.tables[self.paths[0]]
        self.training = [path for path in self.paths if path not in self.held_out] or self.paths
        self.doubts: list[str] = []
        """Cells that could mean two things. They stop training."""
        self.guesses: list[str] = []
        self.merges: list[str] = []

    def _name_classes(self, path: Path, column: str) -> None:
        """Put the names of numbered classes in a column's cells, unless a given label has the numbers as values."""
        table, records = self.tables[path], self.records[path]
        if not (names := table.class_names(place := table.column(column))):
            return
        numbered = [record.cells[place] for record in records]
        named = [_class_name(cell, names) for cell in numbered]
        for name, label in self.given.items():
            if name_key(name) == name_key(table.name_of(column)):
                named = max(
                    named, numbered, key=lambda cells: _count_known(label, Counter(map(text_of, cells)))
                )
        for record, cell in zip(records, named, strict=True):
            record.cells[place] = cell

    def _cells(self, name: str, paths: Sequence[Path]) -> Iterator[tuple[Table, Record, str]]:
        """The text of a column's cells, in the records that are sound and show the model something."""
        for path in paths:
            table, place = self.tables[path], self.tables[path].column(name)
            for record in filter(self.inputs[path].has_input, self.records[path]):
                yield table, record, text_of(record.cells[place])

    @cached_property
    def label_columns(self) -> dict[str, tuple[str, Label]]:
        """For each label column, the name that the schema gives it, and its label."""
        given = {name_key(name): name for name in self.given}
        matched = {name: given.pop(name_key(self.first.name_of(name)), None) for name in self.names}
        renamed = [name for name, match in matched.items() if match is None]
        if self.known and not self.columns.questions:
            matched |= self._stand_ins(renamed, list(given.values()))
        return {
            name: (match, self.given[match]) if match else self._infer(name)
            for name, match in matched.items()
        }

    def _stand_ins(self, columns: Sequence[str], names: list[str]) -> dict[str, str]:
        """The model's label that each renamed column stands for: in turn, or else the only one with its values."""
        found, is_in_turn = {}, len(columns) == len(names)
        for column, in_turn in zip(columns, [*names] if is_in_turn else [None] * len(columns), strict=True):
            texts = Counter(text for *_, text in self._cells(column, self.paths) if text)
            fitting = [name for name in names if 2 * _count_known(self.given[name], texts) > texts.total()]
            if name := in_turn if in_turn in fitting else fitting[0] if len(fitting) == 1 else None:
                logger.info(f"The column {column!r} is read as the model's {name!r}")
                found[column] = name
                names.remove(name)
        return found

    def _infer(self, column: str) -> tuple[str, Label]:
        name, cells = self.first.name_of(column), list(self._cells(column, self.training))
        counts = Counter(text for *_, text in cells if text)
        if not counts:
            self._refuse_faults(self.training)
        with error_context(f"{self.training[0]}, column {name!r}"):
            inferred = infer(name, counts)
        reasons = dict(inferred.doubts)
        for table, record, text in cells if reasons else ():
            if reason := reasons.pop(spelling(text), None):
                self.doubts.append(f"{table.where(record)}, column {name!r}: {spelling(text)!r} {reason}")
        if inferred.label.type == "choice":
            spellings = {label_key(value): value for value in inferred.label.values}
            others = {text: spellings.get(label_key(text), text) for text in map(spelling, counts)}
            if merged := [
                f"{text!r:.30} as {value!r:.30}" for text, value in others.items() if text != value
            ]:
                self.merges.append(
                    f"The column {name!r} has spellings that are one class: it reads {', '.join(merged[:3])}"
                    + " and more" * (len(merged) > 3)
                )
        guess, empty = inferred.guess, len(cells) - counts.total()
        if inferred.label.type == "tags" and empty:
            guess = f'{guess}. Its {empty:,} empty cells are skipped; if they mean that no tag applies, set none = [""]'
        if guess:
            where = f" in {QUESTIONS_FILE}" if inferred.label.type != "tags" or empty else ""
            self.guesses.append(f"The column {name!r} is read {guess}{where}.")
        return name, inferred.label

    @cached_property
    def schema(self) -> TableSchema:
        inputs, known = self.inputs[self.paths[0]].schema, self.known or TableSchema()
        roles = {key: getattr(self.columns, key) for key in ("id", "group", "time")}
        schema = TableSchema(
            text=inputs.text,
            image=inputs.image,
            labels=dict(self.label_columns.values()),
            **{key: self.first.name_of(name) if name else getattr(known, key) for key, name in roles.items()},
            **{key: getattr(self.columns, key) or getattr(known, key) for key in ("sheet", "encoding")},
        )
        if (count := len(schema.question_labels)) > MAX_QUESTIONS:
            raise InputError(
                f"{self.paths[0]}: its labels make {count} questions, and the most is {MAX_QUESTIONS}"
            )
        return schema

    def _role(self, table: Table, role: str) -> str | None:
        """The column that is named for a role, or else the one that had it in training, if the table has that."""
        usual = getattr(self.known, role, None) or ("id" if role == "id" else None)
        return getattr(self.columns, role) or (usual if usual and len(table.matches(usual)) == 1 else None)

    @cached_property
    def times(self) -> dict[str, float]:
        """The moment that each cell of the time column stands for."""
        names = {self._role(table, "time") for table in self.tables.values()}
        if None in names:
            return {}
        name, places = str(names.pop()), dict[str, str]()
        for table, record, text in self._cells(name, self.paths):
            places.setdefault(spelling(text), f"{table.where(record)}, column {name!r}")
        with suppress(*() if self.columns.time else (InputError,)):  # a model can be scored without them
            return read_times(places)
        return {}

    def _refuse_faults(self, paths: Sequence[Path]) -> None:
        for path in paths:
            for record in (record for record in self.records[path] if record.fault):
                raise InputError(f"{self.tables[path].where(record)}: {record.fault}")

    def swallowed_rows(self, path: Path) -> Iterator[str]:
        """A message for each cell that a stray quote has made of several rows: every line of it has a label."""
        table = self.tables[path]
        column, (_, label) = next(iter(self.label_columns.items()))
        place = table.column(column)
        for record in self.records[path] if table.unit == "line" and table.head.line >= 0 else ():
            for start, cell in enumerate(record.cells[:place]):
                if isinstance(cell, str) and "\n" in cell:
                    lines = [line.split(table.style.delimiter) for line in cell.splitlines()[:-1]]
                    after = len(record.cells) - place
                    ends = Counter(
                        cells[-after] for cells in lines if len(cells) >= len(record.cells) - start
                    )
                    if lines and _count_known(label, ends) == len(lines):
                        yield (
                            f"{table.where(record)}: a cell starts with a quote that ends {len(lines)} lines later, "
                            "and takes in the rows between; put the cell in quotes, and write its own quote twice"
                        )

    def _answers(self, name: str, label: Label, text: str, is_held_out: bool) -> list[Answer]:
        options = label.read(text)
        unlisted = [option for option in options or () if isinstance(option, str)]
        if unlisted and not is_held_out:
            raise unknown("label", unlisted[0], label.values)
        if options is None or (unlisted and label_key(text) in MISSING - {"none"}):
            return []
        if label.type != "tags":
            return [
                Answer(name, label.question, -1, unlisted[0])
                if unlisted
                else Answer(name, label.question, int(options[0]))
            ]
        families = [f"{name}:{tag}" for tag in label.values]
        return [
            Answer(family, self.schema.question_labels[family].question, int(index in options))
            for index, family in enumerate(families)
        ] + [Answer(f"{name}:{tag}", label.of_tag(tag).question, -1, tag) for tag in unlisted]

    def rows(self, path: Path) -> list[Row]:
        self._refuse_faults([path])
        table, schema, times = self.tables[path], self.schema, self.times
        for message in (*self.swallowed_rows(path), *(f"{doubt}. {SETTLE}" for doubt in self.doubts)):
            raise InputError(message)
        for notes in (self.guesses, self.merges):
            while notes:
                logger.info(notes.pop(0))
        roles = {
            role: table.column(name) for role in ("id", "group", "time") if (name := self._role(table, role))
        }
        if schema.group and "group" not in roles:
            logger.warning(
                f"{path} has no column {schema.group!r}, so rows of groups that were trained on may be scored"
            )
        labels = [(table.column(column), name, label) for column, (name, label) in self.label_columns.items()]
        is_held_out = bool(self.known) or path not in self.training
        answers: dict[tuple[str, str], list[Answer]] = {}
        rows, textless, shown = list[Row](), list[Record](), self.inputs[path]
        for record in self.records[path]:
            with error_context(table.where(record)):
                state, images = shown(record)
                files = tuple(map(image_file, images))
            if not state and not images:
                textless += [record] if any(text_of(record.cells[place]) for place, *_ in labels) else []
                continue
            cells = {role: spelling(record.cells[place]) for role, place in roles.items()}
            stem, group = (
                cells.get("id") or f"{path.name}:{record.line}",
                cells.get("group", "").casefold() or None,
            )
            for place, name, label in labels:
                if (key := (name, text_of(record.cells[place]))) not in answers:
                    with error_context(f"{table.where(record)}, column {name!r}"):
                        answers[key] = self._answers(name, label, key[1], is_held_out)
                rows += [
                    Row(
                        id=f"{stem}/{answer.family}",
                        state=state,
                        question=answer.question,
                        gold=answer.gold,
                        family=answer.family,
                        group=group,
                        images=files,
                        time=times.get(cells.get("time", "")),
                        schema=schema,
                        unlisted=answer.unlisted,
                    )
                    for answer in answers[key]
                ]
        if textless:
            logger.info(
                f"Left out {len(textless)} rows with labels but no text; the first is {table.where(textless[0])}"
            )
        if not rows:
            raise InputError(f"{path} holds no labelled rows")
        _report_unlisted(path, rows)
        return rows


def _count_known(label: Label, texts: Counter[str]) -> int:
    """How many of the cells name nothing but values of the label."""
    options = ((label.read(text), count) for text, count in texts.items())
    return sum(
        count for found, count in options if found and all(isinstance(option, int) for option in found)
    )


def _report_unlisted(path: Path, rows: Sequence[Row]) -> None:
    counts = Counter((row.tag_column or row.family, row.unlisted) for row in rows if row.unlisted)
    names = ", ".join(
        f"{label!r:.60} in {column!r} ({count:,})" for (column, label), count in counts.most_common(10)
    )
    names += f" and {len(counts) - 10} more" if len(counts) > 10 else ""
    if counts.total() == len(rows):
        raise InputError(f"{path}: none of its labels is among the options that training had: {names}")
    if counts:
        logger.warning(f"{path} has labels that training did not, so their rows count as wrong: {names}")
