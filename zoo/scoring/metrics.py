"""Metrics under the four rule sets.

Each metric takes a matrix of row weights, one line a resample, so one formula serves both the plain score
(a line of ones) and the bootstrap.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_args

import numpy as np

from zoo.kinds import KINDS, Kind
from zoo.plugins.errors import unknown
from zoo.registry.schema import Rules
from zoo.scoring.decision_index import DecisionIndex
from zoo.scoring.image_metrics import image_metrics
from zoo.scoring.predictions import TIER_WEIGHTS, Prediction
from zoo.scoring.weighted import Array, first_number, mean_of_present, ratio

BAND = (0.2, 0.8)
BINS = 10
SMALLEST_PROBABILITY = 1e-12
REFUSAL_NLL = -np.log(0.001)
"""A refused row counts as a confident mistake: one that gave the right answer this little probability."""
HIGHER_IS_BETTER = ("accuracy", "intelligence", "capability", "coverage", "decision_index")


def check_rules(rules: str) -> None:
    if rules not in get_args(Rules):
        raise unknown("rule set", rules, get_args(Rules))


def _facts(prediction: Prediction) -> dict[str, float]:
    """One row's part in every metric."""
    n, gold, levels = prediction.n, prediction.gold, np.arange(prediction.n)
    steps = max(n - 1, 1)
    facts = {
        "chance": 1 / n,
        "random_error": np.abs(levels - gold).mean() / steps,
        "middle_error": abs((n - 1) / 2 - gold) / steps,
        "is_yes": gold == 1,
    }
    if prediction.probs is None:
        wrong = dict.fromkeys(("answered", "right", "sure_and_right", "in_band", "top", "yes", "rps"), 0.0)
        return facts | wrong | {"nll": REFUSAL_NLL, "brier": 2.0, "error": max(gold, n - 1 - gold) / steps}
    probs, truth = np.asarray(prediction.probs, float), levels == gold
    right, in_band = probs.argmax() == gold, prediction.kind == "noul" and BAND[0] < probs[1] < BAND[1]
    return facts | {
        "answered": 1.0,
        "right": right,
        "in_band": in_band,
        "sure_and_right": right and not in_band,
        "top": probs.max(),
        "yes": probs[-1],
        "brier": ((probs - truth) ** 2).sum(),
        "nll": -np.log(max(probs[gold], SMALLEST_PROBABILITY)),
        "error": abs(probs @ levels / probs.sum() - gold) / steps,
        "rps": ((probs.cumsum() - truth.cumsum())[:-1] ** 2).sum() / steps,
    }


class Scores:
    """The metrics of one set of predictions. A metric is NaN where it has no rows."""

    def __init__(self, predictions: Sequence[Prediction], rules: str = "v1.5-style") -> None:
        check_rules(rules)
        self.predictions, self.rules = predictions, rules
        facts = [_facts(prediction) for prediction in predictions]
        self.facts = {name: np.array([row[name] for row in facts], float) for name in facts[0]}
        self.kinds = {kind: np.array([p.kind == kind for p in predictions]) for kind in KINDS}
        self.tiers = np.array([p.tier or "standard" for p in predictions])
        if rules in ("v1.5", "v1.6"):
            for tier in set(self.tiers.tolist()) - TIER_WEIGHTS.keys():
                raise unknown("tier", tier, TIER_WEIGHTS)

    @cached_property
    def _index(self) -> DecisionIndex:
        return DecisionIndex(self.predictions)

    def metric(self, name: str, weights: Array) -> Array:
        if name == "decision_index":
            return self._index.index(weights)
        if name in ("ece", "intelligence", "capability"):
            return getattr(self, name)(weights)
        return self._mean({"accuracy": "right", "coverage": "answered"}.get(name, name), weights)

    def _mean(self, fact: str, weights: Array) -> Array:
        return ratio(weights @ self.facts[fact], weights.sum(axis=1))

    def ece(self, weights: Array, confidence: str = "top", outcome: str = "right") -> Array:
        """Over answered rows, in ten equal bins."""
        stated, answered = self.facts[confidence], self.facts["answered"]
        bins = np.minimum((stated * BINS).astype(int), BINS - 1)
        gaps = (bins[:, None] == np.arange(BINS)) * ((self.facts[outcome] - stated) * answered)[:, None]
        return ratio(np.abs(weights @ gaps).sum(axis=1), weights @ answered)

    def competence(self, kind: Kind, weights: Array) -> Array:
        """How far above chance, to at most 100. A question with one option tests nothing, and is left out."""
        weights = weights * (self.kinds[kind] & (self.facts["chance"] < 1))
        if self.rules in ("v1.5-style", "proxy"):
            return self._cell(kind, weights)
        cells = [self._cell(kind, weights * (self.tiers == tier)) for tier in TIER_WEIGHTS]
        mean = mean_of_present(cells, list(TIER_WEIGHTS.values()))
        return np.maximum(mean, 0) if self.rules == "v1.6" else mean

    def _cell(self, kind: Kind, weights: Array) -> Array:
        facts = self.facts
        if kind == "noul":
            return 200 * self._mean("sure_and_right", weights) - 100
        if kind == "score" and self.rules != "proxy":
            baseline = weights @ facts["random_error"]
            if self.rules == "v1.6":
                middle = weights @ facts["middle_error"]
                baseline = np.where(middle > 0, middle, baseline)
            return 100 * (1 - ratio(weights @ facts["error"], baseline))
        gain, room = facts["right"] - facts["chance"], 1 - facts["chance"]
        if self.rules in ("v1.5", "v1.6"):
            return 100 * ratio(weights @ gain, weights @ room)
        return 100 * ratio(weights @ np.nan_to_num(ratio(gain, room)), weights.sum(axis=1))

    def intelligence(self, weights: Array) -> Array:
        return mean_of_present([self.competence(kind, weights) for kind in KINDS])

    def capability(self, weights: Array) -> Array:
        """An estimate: the official figure needs sealed tasks, and parts of its formula are unpublished."""

        def calibration(rows: Array, *facts: str) -> Array:
            return 100 * np.maximum(1 - 2 * self.ece(weights * rows, *facts), 0)

        noul, choice, score = (self.kinds[kind] for kind in KINDS)
        hard = choice & (self.tiers == "hard")
        ranked = 100 * (1 - self._mean("rps", weights * score * self.facts["answered"]))
        parts = [
            calibration(hard if hard.any() else choice),
            calibration(noul, "yes", "is_yes"),
            (ranked + calibration(score)) / 2,
        ]
        return (self.intelligence(weights) + mean_of_present(parts)) / 2

    def summary(self) -> dict[str, Any]:
        families = np.array([prediction.family for prediction in self.predictions])
        by_family = {name: self._summary(families == name) for name in sorted(set(families.tolist()))}
        result = {"rules": self.rules, **self._summary(np.ones(len(families), bool)), "by_family": by_family}
        has_images = np.array([bool(prediction.images) for prediction in self.predictions])
        if has_images.any():
            result |= image_metrics([prediction for prediction in self.predictions if prediction.images])
            if not has_images.all():
                result["by_modality"] = {
                    "text": self._summary(~has_images),
                    "image": self._summary(has_images),
                }
        return result | self._index.summary()

    def _summary(self, rows: Array) -> dict[str, Any]:
        weights = rows[None].astype(float)
        names = ("coverage", "accuracy", "intelligence", "ece", "brier", "nll", "capability")
        competence = {kind: first_number(self.competence(kind, weights)) for kind in KINDS}
        return {
            "n": int(rows.sum()),
            **{name: first_number(self.metric(name, weights)) for name in names},
            "competence": {kind: value for kind, value in competence.items() if value is not None},
            "band": int(self.facts["in_band"][rows].sum()),
        }


def metrics(predictions: Sequence[Prediction], rules: str = "v1.5-style") -> dict[str, Any]:
    return Scores(predictions, rules).summary()


def capability_range(open_score: float, unseen: float) -> tuple[float, float]:
    """An estimate of the official Capability, from Intelligence on open tasks and on unseen families.

    Sealed tasks have scored 7.8 to 14.9 above unseen families, and calibration has run from 72 to 85.
    """
    low, high = (
        (0.5 * open_score + 0.5 * (unseen + offset) + part) / 2 for offset, part in ((7.8, 72), (14.9, 85))
    )
    return low, high
