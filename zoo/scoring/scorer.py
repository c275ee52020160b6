"""A model's logits on labelled rows, computed once and stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from zoo.chunking import REQUESTS_AT_ONCE, chunks
from zoo.data.requests import Request
from zoo.data.rows import Row, rows_digest
from zoo.data.splits import by_state
from zoo.inference.decider import Decider, Prepared
from zoo.model.answers import softmax
from zoo.model.passes import OutOfMemory
from zoo.model.precision import permitted
from zoo.model.spec import Spec
from zoo.model.stored import StoredModel
from zoo.packages.loading import Package
from zoo.plugins import Device, InputError, WindowError
from zoo.plugins.errors import error_context
from zoo.plugins.hooks import Dtype
from zoo.plugins.layout import by_budget
from zoo.plugins.manager import part_fingerprints
from zoo.plugins.questions import Floats, TooManyOptions
from zoo.progress import progress
from zoo.scoring.predictions import Prediction, predictions_for
from zoo.store import Artifact

if TYPE_CHECKING:
    from zoo.model.weights import Weights

QUESTIONS_A_REQUEST = 64
LOGITS = "logits.npz"
Refusals = tuple[type[Exception], ...]
REFUSALS: Refusals = (WindowError, TooManyOptions)
"""The errors for which a row counts as unanswered. Any other stops the scoring."""


class Scorer:
    """A scorer gives one model's logits on rows. It loads the model only for rows that are not stored.

    `key` names the tensors. Temperatures play no part in logits, so fitting them needs no new scorer.
    """

    def __init__(
        self, weights: Weights | StoredModel, key: str, device: Device, name: str, runtime: str = "auto"
    ) -> None:
        self._weights, self.key, self.name, self.runtime = weights, key, name, runtime
        self.asked_device = device
        self.device = permitted(weights.spec, device, name)
        self._loaded: dict[Dtype, Decider] = {}

    @classmethod
    def of(cls, package: Package, device: Device, runtime: str = "auto") -> Self:
        """A package's scorer, in the precision that `zoo.load` would choose on that device.

        Here `auto` is torch, unless it is an export: stored logits must not follow what happens to be compiled.
        """
        if runtime == "auto" and not package.stored.is_export:
            return cls(package.weights, package.digest, device, package.name)
        decider = Decider(package.stored, device, package.name, runtime=runtime, digest=package.digest)
        scorer = cls(package.stored, package.digest, decider.device, package.name, decider.runtime_name)
        scorer._loaded[decider.device.dtype] = decider
        return scorer

    @property
    def weights(self) -> Weights:
        return self._weights.weights if isinstance(self._weights, StoredModel) else self._weights

    @property
    def decider(self) -> Decider:
        return self._decider(self.device.dtype)

    def _decider(self, dtype: Dtype) -> Decider:
        """Only one precision is in memory at a time."""
        if dtype not in self._loaded:
            self.release()
            weights = self._weights if dtype == self.device.dtype else self.weights.on_trial()
            device = replace(self.device, dtype=dtype)
            self._loaded[dtype] = Decider(weights, device, self.name, runtime=self.runtime)
        return self._loaded[dtype]

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that logits depend on, besides the rows and the precision."""
        spec = self._weights.spec
        parts = {"method": spec.method, "layout": spec.prompt.layout, "head": spec.head.kind}
        parts |= {} if self.runtime == "auto" else {"runtime": self.runtime}
        return {
            "model": self.key,
            "base": [files.identity for files in spec.checkpoints.values()],
            "parts": [parts, part_fingerprints(**parts)],
            "stored": [spec.questions, spec.table and spec.table.text],
        }

    def release(self) -> None:
        self._loaded.clear()

    def logits(
        self,
        rows: Sequence[Row],
        split: str = "rows",
        dtype: Dtype | None = None,
        refusals: Refusals = REFUSALS,
    ) -> list[Floats | None]:
        """Each row's logits, [options], or None if the model refuses it. `split` names the rows in messages."""
        if not rows:
            return []
        precision = dtype or self.device.dtype

        def build(folder: Path) -> None:
            decider, title = self._decider(precision), f"{self.name}: scoring {split}"
            with (
                decider.storing(path for row in rows for path in row.images),
                progress(title, len(rows)) as advance,
            ):
                found = [
                    np.empty(0, np.float32) if logits is None else logits
                    for logits in row_logits(decider, rows, advance, refusals)
                ]
            np.savez(folder / LOGITS, values=np.concatenate(found), ends=np.cumsum(list(map(len, found))))

        step = Artifact.of("logits", **self._identity, rows=rows_digest(rows), dtype=precision, file=LOGITS)
        step.run(build)
        with np.load(step.folder / LOGITS) as stored:
            pieces = np.split(stored["values"].astype(np.float64), stored["ends"][:-1])
        return [logits if len(logits) else None for logits in pieces]

    def predictions(
        self, rows: Sequence[Row], split: str = "rows", spec: Spec | None = None
    ) -> list[Prediction]:
        """The model's answers. With a `spec`, they are those of the same tensors packaged with that spec.

        A row with images is also asked without them, to see how sure the model is when blind.
        """
        dtype = permitted(spec, self.asked_device, self.name).dtype if spec else self.device.dtype

        def probabilities(asked: Sequence[Row], title: str) -> list[list[float] | None]:
            return calibrated(spec or self._weights.spec, asked, self.logits(asked, title, dtype), dtype)

        blind_rows = [replace(row, images=()) if row.images else None for row in rows]
        distinct = {row.key: row for row in blind_rows if row}
        answers = zip(distinct, probabilities(list(distinct.values()), f"{split}, blind"), strict=True)
        confidence = {key: probs and max(probs) for key, probs in answers}
        return [
            replace(prediction, blind=confidence[blind.key] or None) if blind else prediction
            for prediction, blind in zip(
                predictions_for(rows, probabilities(rows, split)), blind_rows, strict=True
            )
        ]


def calibrated(
    spec: Spec, rows: Sequence[Row], logits: Sequence[Floats | None], dtype: str = "fp32"
) -> list[list[float] | None]:
    """Each row's probabilities, with the spec's temperatures."""
    return [
        None
        if values is None
        else softmax(values, spec.temperature(row.question.type, bool(row.images), dtype)).tolist()
        for row, values in zip(rows, logits, strict=True)
    ]


def request_for(*rows: Row) -> Request:
    """One request that asks the questions of rows which share a state and images."""
    families = [row.family for row in rows]
    names = (
        families if len(set(families)) == len(rows) else [f"{name} {n}" for n, name in enumerate(families)]
    )
    questions = {name: row.question for name, row in zip(names, rows, strict=True)}
    return Request(rows[0].state, questions, rows[0].images)


def row_logits(
    decider: Decider, rows: Sequence[Row], advance: Callable[[int], None], refusals: Refusals = REFUSALS
) -> list[Floats | None]:
    """Each row's logits, or None if it is refused. Rows that share a state go in one request."""

    def as_trained(place: int) -> Row:
        """A model of a table is shown its columns as it was in training."""
        row, table = rows[place], decider.spec.table
        return replace(row, state=table.canonical_state(row.state)) if table else row

    def prepared(places: list[int]) -> Iterator[tuple[list[int], Prepared]]:
        """If a request is refused, its rows are tried one by one, to find those at fault."""
        try:
            with error_context(f"row {rows[places[0]].id}"):
                request = decider.prepare(request_for(*map(as_trained, places)))
        except InputError as error:
            if len(places) == 1 and not isinstance(error, refusals):
                raise
            for place in places if len(places) > 1 else ():
                yield from prepared([place])
        else:
            yield places, request

    def answer(groups: list[list[int]]) -> None:
        """If the questions of one state do not fit in memory together, half as many are asked at once."""
        requests = [pair for places in groups for pair in prepared(places)]
        prompts = [prompt for _, (_, of_request) in requests for prompt in of_request]
        answered, most = [place for places, _ in requests for place in places], max(map(len, groups))
        try:
            for place, logits in zip(answered, decider.logits(prompts), strict=True):
                found[place] = logits
        except OutOfMemory:
            if most == 1:
                raise
            answer([half for places in groups for half in chunks(places, most // 2)])

    found: list[Floats | None] = [None] * len(rows)
    for groups in by_budget(((places, len(places)) for places in _sharing_a_state(rows)), REQUESTS_AT_ONCE):
        answer(groups)
        advance(sum(map(len, groups)))
    return found


def _sharing_a_state(rows: Sequence[Row]) -> Iterator[list[int]]:
    """The places of the rows, in groups that fit one request."""
    for places in by_state(rows):
        yield from chunks(places, QUESTIONS_A_REQUEST)
