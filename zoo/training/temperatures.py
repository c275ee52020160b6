"""Fitting temperatures: the numbers that logits are divided by, so that probabilities match how often they are right.

They minimise NLL. Fitting them to the band or to Intelligence would only reward over-confidence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from zoo.data.rows import Row
from zoo.data.splits import clusters
from zoo.files import digest_of
from zoo.model.answers import softmax
from zoo.plugins.questions import Floats
from zoo.plugins.specs import KINDS, Kind

LOWEST, HIGHEST = 0.1, 20.0
MAX_CALIBRATION_ROWS = 4000
PRIOR_ROWS = 20
"""A fit on this many rows is taken halfway, in log terms, from the previous temperature."""


class Scored(NamedTuple):
    """Rows, each with its logits, or with None if the model refused it."""

    rows: Sequence[Row]
    logits: Sequence[Floats | None]

    def of_kind(self, kind: Kind, has_images: bool) -> tuple[list[Row], list[Floats]]:
        """Those of one type and modality whose NLL depends on the temperature."""
        pairs = [
            (row, logits)
            for row, logits in zip(self.rows, self.logits, strict=True)
            if logits is not None and len(logits) > 1 and row.gold >= 0
            if (row.question.type, bool(row.images)) == (kind, has_images)
        ]
        return [row for row, _ in pairs], [logits for _, logits in pairs]


@dataclass(frozen=True)
class Temperatures:
    """A temperature for each type of question. A type with none for images uses that for text, or else 1."""

    text: Mapping[Kind, float] = field(default_factory=dict)
    images: Mapping[Kind, float] = field(default_factory=dict)

    def get(self, kind: Kind, has_images: bool) -> float:
        return {**self.text, **(self.images if has_images else {})}.get(kind, 1.0)

    def probabilities(self, scored: Scored) -> list[list[float] | None]:
        return [
            None
            if logits is None
            else softmax(logits, self.get(row.question.type, bool(row.images))).tolist()
            for row, logits in zip(*scored, strict=True)
        ]


class Margins:
    """Rows of one type as an array, [rows, options], of each option's logit less the right option's."""

    def __init__(self, margins: Floats) -> None:
        self.margins = margins

    @classmethod
    def of(cls, rows: Sequence[Row], logits: Sequence[Floats]) -> "Margins":
        margins = np.full((len(rows), max(map(len, logits))), -np.inf)
        for line, row, values in zip(margins, rows, logits, strict=True):
            line[: len(values)] = values - values[row.gold]
        return cls(margins)

    def nll(self, log_temperature: float) -> float:
        return float(logsumexp(self.margins / np.exp(log_temperature), axis=1).sum())

    def best(self) -> float:
        """The log of the temperature with the lowest NLL."""
        if (self.margins <= 0).all():  # no mistakes: sharper is always better, until rounding hides it
            return float(np.log(LOWEST))
        return float(minimize_scalar(self.nll, bounds=np.log([LOWEST, HIGHEST]), method="bounded").x)

    def best_smoothed(self) -> float:
        """The same with Platt's targets, by which each of n rows is wrong with a chance of 1 in n + 2."""
        offered = np.isfinite(self.margins)
        wrong = (np.where(offered, self.margins, 0).sum(axis=1) / (offered.sum(axis=1) - 1)).sum()

        def loss(log_temperature: float) -> float:
            return self.nll(log_temperature) - wrong / (len(offered) + 2) / np.exp(log_temperature)

        return float(minimize_scalar(loss, bounds=np.log([LOWEST, HIGHEST]), method="bounded").x)


def in_first_half(rows: Sequence[Row]) -> np.ndarray:
    """For each row, whether it is in the first of two halves that divide no cluster."""
    names = clusters(rows)
    first = set(sorted(set(names), key=digest_of)[::2])
    return np.array([name in first for name in names], bool)


def fit_temperatures(
    calibration: Scored,
    previous: Temperatures | None = None,
    checking: Scored | None = None,
    kinds: Sequence[Kind] = KINDS,
) -> tuple[Temperatures, list[str]]:
    """A temperature for each type and modality that has rows, and sentences about any that could not be fitted.

    A `previous` temperature stays if it has no rows, or if it does better than the new one on the `checking` rows.
    """
    previous = previous or Temperatures()
    tables, faults = {False: dict(previous.text), True: dict(previous.images)}, []
    for has_images, kind in product(tables, kinds):
        rows, logits = calibration.of_kind(kind, has_images)
        checked = (checking or Scored([], [])).of_kind(kind, has_images)
        old, label = previous.get(kind, has_images), f"{kind} with images" if has_images else kind
        if not rows:
            if checked[0] and has_images and tables[False].get(kind, old) != old:
                tables[True][kind] = old  # or these rows would take the new temperature for text, unchecked
            continue
        new, fault = fit_temperature(rows, logits, old)
        if has_images and (softer := _no_surer_than_shown(rows, logits, old)) > max(new, old):
            new, fault = softer, fault if new > old else None
        if fault:
            faults.append(f"The temperature of {label} is at the edge of its range: {fault}.")
        if checked[0] and (margins := Margins.of(*checked)).nll(np.log(new)) > margins.nll(np.log(old)):
            faults.append(
                f"The temperature of {label} stays {old:.3g}: {new:.3g} did worse on the checking half."
            )
            new = old
        tables[has_images][kind] = new
    return Temperatures(tables[False], tables[True]), faults


def _no_surer_than_shown(rows: Sequence[Row], logits: Sequence[Floats], previous: float) -> float:
    """The temperature at which a model is as sure as this many rows could show, drawn toward `previous`.

    A projector is fitted to the training rows before the torso trains on them. The torso then meets hardly a
    mistake, and its logits grow far past what any calibration rows can check.
    """
    share = len(rows) / (len(rows) + PRIOR_ROWS)
    return float(previous ** (1 - share) * np.exp(share * Margins.of(rows, logits).best_smoothed()))


def fit_temperature(
    rows: Sequence[Row], logits: Sequence[Floats], previous: float = 1.0
) -> tuple[float, str | None]:
    """The temperature of one type, drawn toward `previous` when rows are few, and any fault of the rows."""
    sample, first = Margins.of(rows, logits), in_first_half(rows)
    best, start, count, fault = sample.best(), np.log(previous), len(first), None
    if best < np.log(LOWEST) + 0.01:
        cause = f"the {count} calibration rows hold too few mistakes to show how sure to be"
        return previous, f"{cause}, so it stays {previous:.3g}"
    if best > np.log(HIGHEST) - 0.01:
        fault = f"the model's answers say next to nothing about the labels of the {count} calibration rows"
    if first.all():
        return previous, fault
    # Go only as far as helps each half of the rows when fitted on the other.
    halves = [Margins(sample.margins[half]) for half in (first, ~first)]
    crossed = list(zip(halves, [half.best() for half in reversed(halves)], strict=True))
    for share in count / (count + PRIOR_ROWS) * np.array([1, 0.5, 0.25]):
        if sum(half.nll(start + share * (other - start)) - half.nll(start) for half, other in crossed) <= 0:
            return float(np.exp(start + share * (best - start))), fault
    return previous, fault
