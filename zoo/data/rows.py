"""Labelled rows: one state, one question and its answer."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Any

from zoo.data.content import check_content, read_json_lines, write_json_lines
from zoo.data.formats import own_format
from zoo.data.tables.reading import first_object, input_format, is_spreadsheet, needs_columns, objects_in
from zoo.data.tables.schema import TableSchema
from zoo.files import digest_of, file_digest, is_file
from zoo.plugins.errors import InputError, error_context
from zoo.plugins.questions import Question
from zoo.registry.datasets import Teacher
from zoo.registry.fields import validated

DEFAULT_FAMILY = "default"
QUESTIONS_KEPT = 512
KEYS = {"id", "family", "state", "question", "label", "target", "teacher", "weight", "kl_only", "variants"}
KEYS |= {"group", "tier", "images", "unlisted"}


class _QuestionJson:
    """A question's JSON as a row's hashes hold it. One of 200 options takes long to write, so rows share it."""

    def __init__(self, question: Question) -> None:
        self.question = question  # which keeps its id from being used again
        self.with_sorted_keys = json.dumps(question.dump(), sort_keys=True).encode()
        self.escaped = _escaped(question.dump()).encode()


_QUESTION_JSON: dict[int, _QuestionJson] = {}


def _json_of(question: Question) -> _QuestionJson:
    if (found := _QUESTION_JSON.get(id(question))) is None:
        if len(_QUESTION_JSON) >= QUESTIONS_KEPT:
            _QUESTION_JSON.clear()
        found = _QUESTION_JSON[id(question)] = _QuestionJson(question)
    return found


def _escaped(value: Any) -> str:
    """A value's JSON, as it stands inside a JSON string."""
    return json.dumps(json.dumps(value))[1:-1]


def _hash(before: str, question: bytes, after: str) -> str:
    return hashlib.sha256(before.encode() + question + after.encode()).hexdigest()


@dataclass(frozen=True)
class Row:
    """One labelled decision. `gold`, `target` and `teacher` follow the order of `question.names`."""

    id: str
    state: Any
    question: Question
    gold: int
    family: str = DEFAULT_FAMILY
    group: str | None = None
    tier: str | None = None
    images: tuple[Path, ...] = ()
    weight: float = 1.0
    target: tuple[float, ...] | None = None
    """A soft label, trained on in place of `gold`."""
    teacher: tuple[float, ...] | None = None
    teachers: tuple[Teacher, ...] = ()
    """Models whose answers become `teacher` when a recipe needs them."""
    kl_only: bool = False
    """Its label is not used: it only holds the model to its base, and is never evaluated."""
    variants: tuple[Any, ...] = ()
    """Other wordings of the instructions."""
    time: float | None = None
    """If rows have one, the newest are held out."""
    schema: TableSchema | None = field(default=None, repr=False, compare=False)
    """How it was made from a table."""
    unlisted: str | None = None
    """The label of an evaluation row, if it is no option. `gold` is then -1, so that every answer is wrong."""

    @property
    def answer_name(self) -> str:
        """The name of the right option, or the label that is no option."""
        return self.unlisted or self.question.names[self.gold]

    @property
    def is_taught(self) -> bool:
        """Whether it has a teacher's answer, or a teacher for its type of question."""
        return bool(self.teacher) or any(self.question.type in teacher.types for teacher in self.teachers)

    @property
    def is_unlabelled(self) -> bool:
        """Whether it waits for a teacher to label it. Only `zoo teach` reads such rows."""
        return self.gold < 0 and not self.unlisted

    @property
    def tag_column(self) -> str | None:
        """The column of several labels whose `tag` this row asks about, if it asks about one."""
        return self.schema.tag_column(self.family) if self.schema else None

    @property
    def tag(self) -> str | None:
        return self.family[len(column) + 1 :] if (column := self.tag_column) else None

    @cached_property
    def image_digests(self) -> list[str]:
        return [file_digest(path) for path in self.images]

    @cached_property
    def key(self) -> str:
        """A hash of what is asked. Neither the label nor the order of a choice's options changes it."""
        # This is `digest_of([state, question.dump(), image_digests])`.
        state, images = json.dumps(self.state, sort_keys=True), json.dumps(self.image_digests)
        return _hash(f"[{state}, ", _json_of(self.question).with_sorted_keys, f", {images}]")

    @cached_property
    def digest(self) -> str:
        """A hash of all that can affect training or scores. Key order counts, as a prompt shows it."""
        # This is `digest_of([json.dumps([state, question.dump(), variants]), *rest])`.
        labels = [self.unlisted or self.gold, self.target, self.teacher, self.weight, self.kl_only]
        rest = json.dumps([self.image_digests, labels, self.family, self.group, self.tier])[1:]
        before, after = f'["[{_escaped(self.state)}, ', f', {_escaped(self.variants)}]", {rest}'
        return _hash(before, _json_of(self.question).escaped, after)

    def dump(self, folder: Path | None = None) -> dict[str, Any]:
        """The row as JSON data, with image paths relative to `folder`."""
        names, label = self.question.names, self.question.kind.label(self.question, self.gold)
        optional = {
            "group": self.group,
            "tier": self.tier,
            "images": [relative(path, folder) if folder else str(path) for path in self.images],
            "target": self.target and dict(zip(names, self.target, strict=True)),
            "teacher": self.teacher and dict(zip(names, self.teacher, strict=True)),
            "kl_only": self.kl_only,
            "variants": list(self.variants),
        }
        return {
            "id": self.id,
            "family": self.family,
            "state": self.state,
            "question": self.question.dump(),
            **({} if self.kl_only else {"unlisted": self.unlisted} if self.unlisted else {"label": label}),
            **({} if self.weight == 1 else {"weight": self.weight}),
            **{key: value for key, value in optional.items() if value},
        }


def relative(path: Path, folder: Path) -> str:
    """The way from a folder to a file. Links to folders are followed, as `..` follows them when it is read."""
    return way_to(path.parent.resolve() / path.name, folder.resolve())


def way_to(target: PurePath, start: PurePath) -> str:
    """One absolute path from another, with the slashes that any system reads. On another drive it stays absolute."""
    for steps, above in enumerate((start, *start.parents)):
        if target.is_relative_to(above):
            return "/".join([".."] * steps + list(target.relative_to(above).parts))
    return target.as_posix()


def rows_digest(rows: Iterable[Row]) -> str:
    return digest_of([row.digest for row in rows])


def schema_of(rows: Iterable[Row]) -> TableSchema | None:
    """The schema of those rows that came from tables, if they agree on their columns and questions."""
    schemas = list({id(row.schema): row.schema for row in rows if row.schema}.values())
    shown = [schema.model_dump(include={"text", "image", "labels"}) for schema in schemas]
    return schemas[0] if schemas and all(other == shown[0] for other in shown) else None


def is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e300


def _distribution(question: Question, field: str, raw: Any) -> tuple[float, ...] | None:
    if raw is None:
        return None
    values = raw
    if isinstance(raw, dict):
        values = [0.0] * len(question.names)
        with error_context(f"`{field}`"):
            for name, value in raw.items():
                is_index = question.kind.is_ordered and name in question.names
                values[question.kind.index(question, int(name) if is_index else name)] = value
    is_list = isinstance(values, list) and len(values) == len(question.names) and all(map(is_amount, values))
    if not is_list or abs(sum(values) - 1) > 0.02:
        raise InputError(f"`{field}` must give a probability for each option, summing to 1; got {raw!r}")
    return tuple(value / sum(values) for value in values)


def _text(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


@lru_cache(QUESTIONS_KEPT)
def _question_in(text: str) -> Question:
    check_content(raw := json.loads(text))
    return Question.parse(raw)


def _question(raw: Any) -> Question:
    """Rows that ask the same question share it, so that a large file's options are checked and held once."""
    if (
        isinstance(raw, dict)
        and isinstance(criteria := raw.get("criteria"), dict)
        and {*map(type, criteria)} == {str}
    ):
        with suppress(TypeError, ValueError, RecursionError):  # the lines below say what is wrong
            return _question_in(json.dumps(raw))
    check_content(raw)
    return Question.parse(raw)


@lru_cache(QUESTIONS_KEPT)
def _schema_in(text: str) -> TableSchema:
    return validated(TableSchema, json.loads(text), "`table`")


def _schema(raw: Any) -> TableSchema | None:
    """A row's `table` says how a table's columns made it. A user's own key of that name is left alone."""
    return _schema_in(json.dumps(raw)) if isinstance(raw, dict) and "labels" in raw else None


def parse_row(raw: dict[str, Any], folder: Path, needs_label: bool = True) -> Row:
    """One row in the project's own format. Image paths are relative to `folder`."""
    check_content({key: value for key, value in raw.items() if key != "question"})
    for key in ("state", "question"):
        if raw.get(key) is None:
            raise InputError(f"the row has no `{key}` (it has {', '.join(raw) or 'no keys'})")
    if not isinstance(raw["state"], str | dict | list):
        raise InputError(f"`state` must be text, an object or a list; got {raw['state']!r}")
    question = _question(raw["question"])
    target = _distribution(question, "target", raw.get("target"))
    kl_only, weight = raw.get("kl_only") or False, 1.0 if raw.get("weight") is None else raw["weight"]
    images, variants = raw.get("images") or [], raw.get("variants") or []
    if not is_amount(weight):
        raise InputError(f"`weight` must be a number of 0 or more; got {weight!r}")
    if not isinstance(kl_only, bool):
        raise InputError(f"`kl_only` must be true or false; got {kl_only!r}")
    if not isinstance(variants, list):
        raise InputError(f"`variants` must be a list of instructions; got {variants!r}")
    if raw.get("label") is not None:
        gold = question.kind.index(question, raw["label"])
    elif _text(raw.get("unlisted")):
        gold = -1
    elif target or kl_only:
        gold = target.index(max(target)) if target else 0
    elif not needs_label:
        gold = -1
    elif "label" in raw:
        raise InputError("`label` is null; label the row, or remove it")
    else:
        raise InputError(f"the row has no `label` (it has {', '.join(raw)})")
    paths = tuple(folder / str(path) for path in (images if isinstance(images, list) else [images]))
    for path in paths:
        if not is_file(path):
            raise InputError(f"the image {path!s:.500} is missing")
    return Row(
        id=_text(raw.get("id")) or "",
        state=raw["state"],
        question=question,
        gold=gold,
        family=_text(raw.get("family")) or DEFAULT_FAMILY,
        group=_text(raw.get("group")),
        tier=(_text(raw.get("tier")) or "").lower() or None,
        images=paths,
        weight=float(weight),
        target=target,
        teacher=_distribution(question, "teacher", raw.get("teacher")),
        kl_only=kl_only,
        variants=tuple(variants),
        schema=_schema(raw.get("table")),
        unlisted=_text(raw.get("unlisted")) if gold < 0 else None,
    )


def _known_spelling(raw: dict[str, Any]) -> dict[str, Any]:
    """`Label` and `label ` mean `label`; were they ignored, a `Group` would silently leak across splits."""
    known = {key: key.strip().lower() for key in raw if key not in KEYS and key.strip().lower() in KEYS}
    for key, usual in known.items():
        if usual in raw:
            raise InputError(f"both {key!r} and {usual!r} are given")
    return {known.get(key, key): value for key, value in raw.items()} if known else raw


def _raw_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a file or of data in memory, with its place."""
    kind = input_format(path)
    if kind == "parquet":
        from zoo.data.published.image_benchmarks import parquet_rows

        yield from parquet_rows(path)
    elif kind in ("json", "memory"):
        for number, raw, fault in objects_in(path):
            where = f"{path}, {'row' if kind == 'memory' else 'record'} {number}"
            if fault:
                raise InputError(f"{where}: {fault}")
            yield where, {str(key): value for key, value in raw.items()}
    else:
        yield from read_json_lines(path)


def _requested(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """A request with several named questions and no answers, as a row for each. Anything else is as it is."""
    if not isinstance(raw.get("questions"), dict) or "expected" in raw:
        return [raw]
    shared = {key: value for key, value in raw.items() if key not in ("questions", "id")}
    return [
        {**shared, "id": raw.get("id") and f"{raw['id']}/{name}", "family": name, "question": question}
        for name, question in raw["questions"].items()
    ]


def iter_rows(path: Path, needs_labels: bool = True) -> Iterator[Row]:
    """The rows of a file or of data in memory, in our format or any that `zoo.data.formats` knows."""
    if is_spreadsheet(path):
        raise needs_columns(path)
    folder = path.absolute().parent
    for where, raw in _raw_rows(path):
        with error_context(where):
            default_id = f"{path.name}:{where.rpartition(' ')[2]}"
            rows = [
                parse_row(
                    {**row, "id": default_id if row.get("id") is None else row["id"]}, folder, needs_labels
                )
                for one in ([raw] if needs_labels else _requested(raw))
                for row in own_format(_known_spelling(one), path)
            ]
        yield from rows


def read_rows(path: Path, needs_labels: bool = True) -> list[Row]:
    if not (rows := list(iter_rows(path, needs_labels))):
        raise InputError(f"{path} holds no labelled rows")
    return rows


def write_rows(
    path: Path, rows: Sequence[Row], read_in: Path | None = None, with_table: bool = False
) -> None:
    """Images are named from the file's folder, or from `read_in` if the file will move there.

    `with_table` keeps each row's schema, so that a model that is trained on the file reads such tables.
    """
    folder = read_in or path.absolute().parent

    def line(row: Row) -> dict[str, Any]:
        table = with_table and row.schema and row.schema.model_dump(mode="json", exclude_defaults=True)
        return row.dump(folder) | ({"table": table} if table else {})

    write_json_lines(path, map(line, rows))


def holds_table_rows(path: Path) -> bool:
    """Whether a file's rows were made from a table, as far as its first shows."""
    return path.is_file() and _schema(first_object(path).get("table")) is not None
