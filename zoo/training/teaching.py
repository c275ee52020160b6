"""Teacher targets: from any model, trained or not, from another system's URL, or from a file of taught rows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from zoo.chunking import chunks
from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, public
from zoo.data.datasets import dataset_files
from zoo.data.rows import Row, read_rows, write_rows
from zoo.data.splits import sample
from zoo.data.tables.frames import Data, as_source
from zoo.data.tables.schema import TableSchema
from zoo.data.unlabelled import rows_to_teach
from zoo.files import file_digest, refuse_overwrite
from zoo.hardware import choose_device, free_memory
from zoo.model.answers import softmax
from zoo.packages.foreign import is_bare_base
from zoo.packages.loading import Package, find_model
from zoo.plugins import Device, InputError
from zoo.plugins.questions import Floats
from zoo.plugins.specs import KINDS
from zoo.progress import logger, progress
from zoo.registry import Registry, read_registry
from zoo.registry.bases import NamedBase
from zoo.registry.datasets import Teacher
from zoo.registry.fields import ref_kind, validated
from zoo.scoring.endpoint import KEY_VARIABLE, Endpoint, is_endpoint
from zoo.scoring.remote import RemoteScorer
from zoo.scoring.scorer import Scorer, row_logits
from zoo.store import Artifact, RowCache

ROWS_A_SAVE = 128


class Source:
    """The source of a teacher's answers. Making one checks its name, and fetches nothing."""

    def __init__(self, name: str, registry: Registry) -> None:
        self.name, self.registry, path = name, registry, Path(name)
        kind = ref_kind(name, {*registry.candidates, *registry.bases})
        if kind in ("path", "unknown"):
            path = registry.path_or_unknown("bases", name)
        key_env = KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None
        self.endpoint = Endpoint.parse(name, key_env=key_env) if is_endpoint(name) else None
        self.file = path if kind == "path" and path.suffix != ".tar" and path.is_file() else None
        is_base = is_bare_base(path) if kind == "path" else kind == "name" and name not in registry.candidates
        self.base = NamedBase.find(name, registry) if is_base else None
        """The base, if the teacher is known to be one without asking the Hub."""

    def check_for_recipe(self) -> None:
        if self.endpoint:
            raise InputError(
                f"the teacher {self.endpoint.name} can change its answers, so a recipe cannot name it; "
                "store them with `zoo teach`, and give that file as the teacher"
            )

    @cached_property
    def _model(self) -> Package:
        return find_model(self.name, self.registry)

    @property
    def table(self) -> TableSchema | None:
        """How the teacher's training table was read, if it had one."""
        return None if self.file or self.base or self.endpoint else self._model.weights.spec.table

    @property
    def identity(self) -> Any:
        self.check_for_recipe()
        if self.file:
            return file_digest(self.file)
        return self.base.pinned.identity if self.base else self._model.digest

    def can_answer_any(self, rows: Sequence[Row]) -> bool:
        """Tell, without running a model, whether it has an answer for any of these rows."""
        if self.file:
            return any(found is not None for found in _from_file(self.file, rows))
        return any(not (self.base and row.images) for row in rows)

    def answers(self, rows: Sequence[Row], device: Device) -> list[Floats | None]:
        if self.file:
            return _from_file(self.file, rows)
        if self.endpoint:
            asked = RemoteScorer(self.endpoint).predictions(rows)
            return [np.array(answer.probs) if answer.probs else None for answer in asked]
        can_see = self._model.weights.spec.vision is not None
        found = iter(self._replay([row for row in rows if can_see or not row.images], device))
        return [next(found) if can_see or not row.images else None for row in rows]

    def _replay(self, rows: Sequence[Row], device: Device) -> list[Floats | None]:
        """Return a model's answers with no temperature. They are stored by option name."""
        scorer = Scorer.of(self._model, device)
        with RowCache(Artifact.of("replay", model=self._model.digest, dtype=scorer.device.dtype)) as cache:
            missing = list({row.key: row for row in rows if row.key not in cache}.values())
            with progress(f"{self.name}: answers", len(missing)) as advance:
                for chunk in chunks(missing, ROWS_A_SAVE):
                    cache.update(
                        (row.key, b"" if logits is None else logits[np.argsort(row.question.names)].tobytes())
                        for row, logits in zip(chunk, row_logits(scorer.decider, chunk, advance), strict=True)
                    )
            if missing:  # a student may need the teacher's memory
                scorer.release()
                free_memory()
            stored = [np.frombuffer(cache[row.key], np.float32) for row in rows]
        return [
            softmax(logits)[np.argsort(np.argsort(row.question.names))] if len(logits) else None
            for row, logits in zip(rows, stored, strict=True)
        ]


def _from_file(path: Path, rows: Sequence[Row]) -> list[Floats | None]:
    taught = {
        r.key: dict(zip(r.question.names, r.teacher, strict=True)) for r in read_rows(path) if r.teacher
    }
    return [
        np.array([taught[r.key][name] for name in r.question.names]) if r.key in taught else None
        for r in rows
    ]


def with_targets(rows: Sequence[Row], registry: Registry, device: Device) -> list[Row]:
    """Fill in each row's `teacher` from its `teachers`; a later one replaces an earlier one's targets."""
    taught = list(rows)
    for teacher in dict.fromkeys(teacher for row in rows for teacher in row.teachers):
        asked = [
            i for i, row in enumerate(rows) if teacher in row.teachers and row.question.type in teacher.types
        ]
        answers = (
            Source(teacher.model, registry).answers([rows[index] for index in asked], device) if asked else []
        )
        for index, probs in zip(asked, answers, strict=True):
            if probs is not None and (not teacher.agree or agrees(rows[index], probs)):
                taught[index] = replace(rows[index], teacher=tuple(probs.tolist()))
    return taught


def agrees(row: Row, probs: Sequence[float] | Floats) -> bool:
    return row.kl_only or row.is_unlabelled or bool(np.argmax(probs) == row.gold)


class TeacherScore(TypedDict):
    """How often a teacher agreed with the labels that it was not shown."""

    accuracy: float | None
    """None if it answered no row that has a label."""
    chance: float | None
    """The accuracy of guessing."""
    answered: int
    """How many rows with labels it answered."""


class TeachResult(TeacherScore):
    """The result of `teach`."""

    by_type: dict[str, TeacherScore]
    rows: int
    """How many rows were written."""
    with_targets: int
    """How many of them carry the teacher's probabilities."""
    labelled_by_teacher: int
    """How many of them had no label, and now have the teacher's."""
    out: str


@public
def teach(
    teacher: StrPath,
    data: Data,
    out: StrPath,
    *,
    types: Sequence[str] = KINDS,
    agree: bool = False,
    max_rows: int | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> TeachResult:
    """Write rows with a teacher's probabilities, for a student to train on.

    Args:
        teacher: Any model that `load` takes, an untrained base included, or the /v1/systemone URL of a system.
        data: A dataset's name, a path, or data in memory. A row with no label gets the teacher's answer as its label.
        out: The JSON Lines file to write.
        types: The types of question to ask the teacher.
        agree: Keep a target only where it agrees with the row's label.
        max_rows: Only this many rows.
        text, label, image: A table's columns. By default, those of the teacher's own table.
        id, group, time: Its columns that name rows, tie them together, and date them.
        sheet: The sheet of a workbook.
        encoding: The encoding of a text file.
        questions: A questions file: what to ask of a table that has no labels.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    registry, name, source = read_registry(), os.fspath(teacher), as_source(data)
    columns = columns_among(locals())
    refuse_overwrite(Path(out), name, questions, *dataset_files(source, registry))
    asked = validated(Teacher, {"model": name, "types": tuple(types)})
    if not (rows := rows_to_teach(source, registry, columns, Source(name, registry).table)):
        raise InputError(f"{source} has no training rows")
    rows = [
        replace(row, teacher=None, teachers=(asked,))
        for row in (sample(rows, max_rows) if max_rows else rows)
    ]
    rows = with_targets(rows, registry, choose_device(device, precision))
    judged = [row for row in rows if row.teacher and not row.kl_only and not row.is_unlabelled]
    by_type: dict[str, TeacherScore] = {
        kind: _score(typed)
        for kind in KINDS
        if (typed := [row for row in judged if row.question.type == kind])
    }
    if agree:
        rows = [replace(r, teacher=None) if r.teacher and not agrees(r, r.teacher) else r for r in rows]
    kept = [_labelled(row) for row in rows if row.teacher or not row.is_unlabelled]
    if not kept:
        raise InputError(f"{source} has no labels, and the teacher answered none of its rows")
    if left_out := [row.id for row in rows if row.is_unlabelled and not row.teacher]:
        logger.warning(f"Left out {len(left_out):,} rows with no label and no answer, such as {left_out[0]}")
    write_rows(Path(out), kept, with_table=True)
    return {
        **_score(judged),
        "by_type": by_type,
        "rows": len(kept),
        "with_targets": sum(bool(row.teacher) for row in kept),
        "labelled_by_teacher": sum(row.is_unlabelled for row in rows) - len(left_out),
        "out": str(out),
    }


def _labelled(row: Row) -> Row:
    """A row that has no label gets the teacher's likeliest option, and its probabilities as a soft label."""
    return (
        replace(row, gold=int(np.argmax(row.teacher or ())), target=row.teacher) if row.is_unlabelled else row
    )


def _score(rows: Sequence[Row]) -> TeacherScore:
    if not rows:
        return {"accuracy": None, "chance": None, "answered": 0}
    return {
        "accuracy": float(np.mean([agrees(row, row.teacher or ()) for row in rows])),
        "chance": float(np.mean([1 / len(row.question.names) for row in rows])),
        "answered": len(rows),
    }
