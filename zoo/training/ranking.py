"""`zoo rank`: ordering bases by how well a linear model reads the labels from their frozen states."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, listed, public
from zoo.data.datasets import columns_given, read_parts
from zoo.data.rows import Row
from zoo.data.splits import by_state, clusters
from zoo.data.tables.frames import Data, as_source
from zoo.files import digest_of
from zoo.hardware import choose_device, refuse_int8
from zoo.plugins import Device, InputError, ZooError
from zoo.plugins.layout import state_text
from zoo.plugins.questions import Floats
from zoo.progress import logger
from zoo.registry import Registry, read_registry
from zoo.registry.bases import NamedBase
from zoo.training.config import shape_of, spaced_depths
from zoo.training.embeddings import embed

MOST_STATES, FEWEST_STATES, MOST_CHARACTERS = 1000, 100, 150_000
FOLDS = 5
SLIGHT = 0.02
"""A loss of this share of the NLL is worth a shallower model."""
RIDGE = 1.0
"""The penalty, on states of length 1."""
ENGLISH_SHARE = 0.2
"""Text is taken for English if this share of its words are English function words."""
BYTES_A_PARAMETER = 40
"""What tuning takes: weights, gradients, moments and copies."""


class DepthScore(TypedDict):
    """How well a linear model does on a base's states after some layers."""

    layers: int
    nll: float
    accuracy: float


class RankedBase(TypedDict):
    """One base of a ranking."""

    base: str
    score: float
    """The cross-validated NLL of a linear model at its best depth. Lower is better."""
    accuracy: float
    """That model's accuracy."""
    layers: int
    """The suggested depth: the shallowest whose NLL is within 2%, or one standard error, of the best."""
    depths: list[DepthScore]


class RankResult(TypedDict):
    """The result of `rank`."""

    rows: int
    """How many labels the scores rest on."""
    ranking: list[RankedBase]
    """The best base first."""
    skipped: dict[str, str]
    """The reason for each base that was not ranked."""


@public
def rank(
    data: Data,
    *,
    base: StrPath | Sequence[StrPath] | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    group: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> RankResult:
    """Order bases by how well they suit labelled rows, and suggest how many layers to keep, with no training.

    Args:
        data: A dataset's name, a path, or data in memory. Only its training rows are read.
        base: The bases to rank. By default, the registry's sentence encoders that suit the rows and the machine.
        text: A table's text columns.
        label: Its label columns.
        group: A column whose equal values mark related rows.
        sheet: The sheet of a workbook.
        encoding: The encoding of a text file.
        questions: A questions file to read the labels by.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    registry, source, chosen = read_registry(), as_source(data), choose_device(device, precision)
    refuse_int8(chosen)
    columns = columns_given(
        text=text, label=label, group=group, sheet=sheet, encoding=encoding, questions=questions
    )
    sample = RankingSample.of(read_parts({"train": [source]}, registry, columns).get("train", []))
    bases, skipped = [NamedBase.find(name, registry) for name in listed(base)], dict[str, str]()
    if not bases:
        bases, skipped = suitable_bases(registry, sample, chosen)
        bases = download(bases, skipped)
    ranking = [sample.score(found, spaced_depths(shape_of(found).layers), chosen) for found in bases]
    return {
        "rows": sample.size,
        "ranking": sorted(ranking, key=lambda entry: entry["score"]),
        "skipped": skipped,
    }


@dataclass(frozen=True)
class RankingSample:
    """A fixed draw of the training rows: text states, with the labels of the questions that recur."""

    states: list[Row]
    """One row for each state."""
    labels: list[tuple[np.ndarray, np.ndarray]]
    """For each question: the indices of the states that it labels, and their classes, numbered from 0."""
    folds: np.ndarray
    """The fold of each state. Related states share one."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "RankingSample":
        rows = [row for row in rows if not row.kl_only and not row.images and row.state]
        counts = Counter(row.question.key for row in rows)
        rows = [row for row in rows if counts[row.question.key] >= 2 * FOLDS]
        groups = sorted(by_state(rows), key=lambda group: digest_of(rows[group[0]].state))[:MOST_STATES]
        ends = np.cumsum([len(state_text(rows[group[0]].state)) for group in groups])
        groups = groups[: max(FEWEST_STATES, int(np.searchsorted(ends, MOST_CHARACTERS, "right")))]
        labelled: dict[str, list[tuple[int, str]]] = {}
        for number, group in enumerate(groups):
            for row in (rows[index] for index in group):
                labelled.setdefault(row.question.key, []).append((number, row.question.names[row.gold]))
        states = [rows[group[0]] for group in groups]
        folds = np.unique([digest_of(name) for name in clusters(states)], return_inverse=True)[1] % FOLDS
        if (
            ends[: len(groups)].max(initial=0) > MOST_CHARACTERS
        ):  # the fewest states are too long to read whole
            share = MOST_CHARACTERS // len(groups)
            states = [replace(row, state=state_text(row.state)[:share]) for row in states]
        labels = []
        for _, pairs in sorted(labelled.items()):
            indices, classes = (
                np.array([n for n, _ in pairs]),
                np.unique([c for _, c in pairs], return_inverse=True)[1],
            )
            if classes.any() and len(set(folds[indices])) > 1:
                labels.append((indices, classes))
        if not labels:
            raise InputError(
                f"bases are ranked on text rows: a question must be asked of at least {2 * FOLDS} unrelated texts, "
                "with more than one answer, and none is; name the bases to train with --base"
            )
        return cls(states, labels, folds)

    @property
    def size(self) -> int:
        return sum(len(indices) for indices, _ in self.labels)

    @property
    def is_english(self) -> bool:
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        texts = (row.state.values() if isinstance(row.state, dict) else [row.state] for row in self.states)
        words = re.findall(r"[^\W\d_]+", " ".join(str(text) for some in texts for text in some).casefold())
        return sum(word in ENGLISH_STOP_WORDS for word in words) >= ENGLISH_SHARE * max(len(words), 1)

    def score(self, base: NamedBase, depths: Sequence[int], device: Device) -> RankedBase:
        """A base's place in a ranking, from its states at these depths."""
        states = embed(base.pinned, depths, self.states, device)
        found = [self._outcomes(states[:, number]) for number in range(len(depths))]
        best = min(found, key=lambda outcome: outcome[0].mean())
        gaps = [losses - best[0] for losses, _ in found]
        enough = (
            depth
            for depth, gap in zip(depths, gaps, strict=True)
            if gap.mean() <= max(gap.std() / len(gap) ** 0.5, SLIGHT * best[0].mean())
        )
        return {
            "base": base.name,
            "score": float(best[0].mean()),
            "accuracy": float(best[1].mean()),
            "layers": next(enough),
            "depths": [
                {"layers": depth, "nll": float(losses.mean()), "accuracy": float(right.mean())}
                for depth, (losses, right) in zip(depths, found, strict=True)
            ],
        }

    def _outcomes(self, states: Floats) -> tuple[Floats, Floats]:
        """Each label's NLL, and whether it is predicted, by a ridge regression that did not see its fold."""
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import PredefinedSplit, cross_val_predict
        from sklearn.preprocessing import normalize

        units, losses, right = normalize(states - states.mean(axis=0)), [], []
        by_indices: dict[tuple[int, ...], list[np.ndarray]] = {}
        for indices, classes in self.labels:  # questions that label the same states share one fit
            by_indices.setdefault(tuple(indices), []).append(classes)
        for (*chosen,), questions in by_indices.items():
            targets = [np.eye(classes.max() + 1, dtype=np.float32)[classes] for classes in questions]
            folds = PredefinedSplit(self.folds[chosen])
            fitted = cross_val_predict(Ridge(RIDGE), units[chosen], np.hstack(targets), cv=folds)
            edges = np.cumsum([target.shape[1] for target in targets])[:-1]
            for classes, outputs in zip(questions, np.hsplit(fitted, edges), strict=True):
                log_probs = _log_probabilities(outputs, classes)
                losses.append(-log_probs[np.arange(len(classes)), classes])
                right.append(log_probs.argmax(axis=1) == classes)
        return np.concatenate(losses), np.concatenate(right)


def _log_probabilities(fitted: Floats, classes: np.ndarray) -> Floats:
    """A regression's outputs [rows, classes] as evidence on top of the classes' shares, at its best scale."""
    shares = np.bincount(classes) / len(classes)

    def scaled(log_scale: float) -> Floats:
        return log_softmax(np.log(shares) + np.exp(log_scale) * (fitted - shares), axis=1)

    def nll(log_scale: float) -> float:
        return -scaled(log_scale)[np.arange(len(classes)), classes].mean()

    return scaled(minimize_scalar(nll, bounds=(-3, 4), method="bounded").x)


def suitable_bases(
    registry: Registry, sample: RankingSample, device: Device
) -> tuple[list[NamedBase], dict[str, str]]:
    """The registry's sentence encoders that suit the rows and the machine, quickest first; and why others do not.

    An entry that gives its `pooling` is a sentence encoder. Any length suits, since long texts are read in windows.
    """
    entries = {name: entry for name, entry in registry.bases.items() if entry.pooling}
    skipped = {
        name: "it is untried; name it with --base" for name, entry in entries.items() if not entry.tried
    }
    bases, shapes = {}, {}
    for name in (name for name, entry in entries.items() if entry.tried):
        try:
            bases[name] = NamedBase.find(name, registry)
            shapes[name] = shape_of(bases[name])
        except ZooError as error:
            skipped[name] = f"it is out of reach: {error}"
    ordered = sorted(shapes, key=lambda name: (shapes[name].linear_parameters, shapes[name].parameters))
    english = [name for name in ordered if registry.bases[name].languages == ["en"]]
    if sample.is_english:
        skipped |= {name: "the rows are in English" for name in ordered if name not in english and english}
    else:  # the rows may be keywords, codes or logs, so one English base stays
        skipped |= dict.fromkeys(english[1:], "the rows do not look like English")
    for name in ordered:
        if BYTES_A_PARAMETER * shapes[name].linear_parameters > device.memory:
            skipped[name] = f"it needs more memory than {device.name} has"
    return [bases[name] for name in ordered if name not in skipped], skipped


def download(bases: Sequence[NamedBase], skipped: dict[str, str]) -> list[NamedBase]:
    """Say what will be downloaded, and fetch it. A base that is out of reach goes to `skipped`."""
    if absent := [base for base in bases if not base.unpinned.has_weights_here]:
        sizes = (f"{base.name} (about {4 * shape_of(base).parameters / 1e6:,.0f} MB)" for base in absent)
        logger.info(f"Downloading {', '.join(sizes)}")
    reached = []
    for base in bases:
        try:
            files = base.pinned.files()
            files.weights, files.file("tokenizer.json")
        except ZooError as error:
            skipped[base.name] = f"it is out of reach: {error}"
            logger.warning(f"Passing over {base.name}: {error}")
        else:
            reached.append(base)
    if not reached:
        causes = (
            "; ".join(f"{name}: {reason}" for name, reason in skipped.items()) or "it has no sentence encoder"
        )
        raise InputError(f"no base of the registry can be used; name one with --base ({causes})")
    return reached
