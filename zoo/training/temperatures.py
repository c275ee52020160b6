"""Temperatures that minimise NLL. They are never fitted to the band or to Intelligence: that is clamping."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from zoo.data.rows import Row
from zoo.data.splits import clusters
from zoo.files import digest_of
from zoo.kinds import KINDS, Kind
from zoo.model.answers import Floats

LOWEST, HIGHEST = 0.1, 20.0
PRIOR_ROWS = 20
"""A fit on this many rows is taken halfway, in log terms, from 1."""


class Sample:
    """Rows of one type, as each option's logit less the gold option's."""

    def __init__(self, margins: Floats) -> None:
        self.margins = margins

    @classmethod
    def of(cls, rows: Sequence[Row], logits: Sequence[Floats]) -> "Sample":
        margins = np.full((len(rows), max(map(len, logits))), -np.inf)
        for line, row, own in zip(margins, rows, logits, strict=True):
            line[: len(own)] = own - own[row.gold]
        return cls(margins)

    def nll(self, log_temperature: float) -> float:
        return float(logsumexp(self.margins / np.exp(log_temperature), axis=1).sum())

    def best(self) -> float:
        if (self.margins <= 0).all():  # no mistakes: sharper is always better, until rounding hides it
            return float(np.log(LOWEST))
        return float(minimize_scalar(self.nll, bounds=np.log([LOWEST, HIGHEST]), method="bounded").x)


@dataclass
class Fit:
    temperatures: dict[Kind, float] = field(default_factory=dict)
    image_temperatures: dict[Kind, float] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def in_first_half(rows: Sequence[Row]) -> np.ndarray:
    """Deal whole clusters into two halves."""
    names = clusters(rows)
    first = set(sorted(set(names), key=digest_of)[::2])
    return np.array([name in first for name in names], bool)


def fit_temperatures(
    rows: Sequence[Row], logits: Sequence[Floats | None], kinds: Sequence[Kind] = KINDS
) -> Fit:
    """One temperature for each type and modality that has rows."""
    fit = Fit()
    for kind in kinds:
        for has_images, table in ((False, fit.temperatures), (True, fit.image_temperatures)):
            pairs = [
                (row, own)
                for row, own in zip(rows, logits, strict=True)
                if own is not None
                and len(own) > 1
                and (row.question.type, bool(row.images)) == (kind, has_images)
            ]
            if pairs:
                own_rows = [row for row, _ in pairs]
                sample = Sample.of(own_rows, [own for _, own in pairs])
                table[kind], fault = _fit_one(sample, in_first_half(own_rows))
                if fault:
                    label = f"{kind} with images" if has_images else kind
                    fit.faults.append(f"The {label} temperature is at the edge of its range: {fault}.")
    return fit


def _fit_one(sample: Sample, first: np.ndarray) -> tuple[float, str | None]:
    best, count, fault = sample.best(), len(first), None
    if best < np.log(LOWEST) + 0.01:
        return (
            1.0,
            f"the {count} calibration rows hold too few mistakes to show how sure to be, so it stays 1",
        )
    if best > np.log(HIGHEST) - 0.01:
        fault = f"the model's answers say next to nothing about the labels of the {count} calibration rows"
    # Go only as far from 1 as helps each half of the rows when fitted on the other.
    halves = [Sample(sample.margins[half]) for half in (first, ~first)]
    crossed = (
        list(zip(halves, [half.best() for half in reversed(halves)], strict=True)) if not first.all() else []
    )
    for trust in count / (count + PRIOR_ROWS) * np.array([1, 0.5, 0.25]):
        if crossed and sum(half.nll(trust * other) - half.nll(0) for half, other in crossed) <= 0:
            return float(np.exp(trust * best)), fault
    return 1.0, fault
