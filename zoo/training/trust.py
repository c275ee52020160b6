"""When to trust a model: confidence thresholds that reach a wanted accuracy, with a finite-sample bound.

Rows of a cluster are not independent, so one row, picked blind to its answer, stands for each. A candidate
threshold lies just above the (k+1)th highest confidence, for a few k that depend only on the number of
clusters. Given that confidence, the rows above it are independent draws from all that the threshold would
let through, so Clopper and Pearson's bound is exact for them. The candidates share the risk equally.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv

from zoo.data.rows import DEFAULT_FAMILY
from zoo.files import digest_of
from zoo.plugins.errors import InputError
from zoo.scoring.predictions import Prediction
from zoo.scoring.weighted import Array

DEFAULT_ACCURACY = 0.95
RISK = 0.05
"""The chance, for one question, of storing a threshold whose true accuracy is below its bound."""
MAX_CANDIDATES = 20
SMALLEST_STEP = 20
"""Clusters between one candidate and the next: closer ones would use up risk and gain little."""


def outcomes(predictions: Sequence[Prediction]) -> tuple[Array, Array]:
    """Each row's top probability, and whether that answer is right. A refusal has 0, and is wrong."""
    top = [0.0 if own.probs is None else max(own.probs) for own in predictions]
    right = [own.probs is not None and np.argmax(own.probs) == own.gold for own in predictions]
    return np.array(top, float), np.array(right, bool)


def by_family(predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    families: dict[str, list[Prediction]] = {}
    for own in predictions:
        families.setdefault(own.family, []).append(own)
    return dict(sorted(families.items()))


def _one_a_cluster(predictions: Sequence[Prediction]) -> list[int]:
    members: dict[str | int, list[int]] = {}
    for index, own in enumerate(predictions):
        members.setdefault(index if own.cluster is None else own.cluster, []).append(index)
    return [
        own[0] if len(own) == 1 else min(own, key=lambda index: digest_of([name, predictions[index].id]))
        for name, own in members.items()
    ]


def _fewest(accuracy: float, risk: float) -> int:
    """How many right answers, with no wrong one, it takes to show an accuracy."""
    return math.ceil(math.log(risk) / math.log(accuracy))


def _counts(clusters: int, accuracy: float) -> list[int]:
    """How many clusters each candidate lets through, the most first. None is too small ever to pass.

    The least sure is always held back, so that an answer less sure than any that was seen needs review.
    """
    counts = range(clusters - 1, 0, -max(SMALLEST_STEP, math.ceil(clusters / MAX_CANDIDATES)))
    return [count for tried, count in enumerate(counts, 1) if count >= _fewest(accuracy, RISK / tried)]


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"


def _fit(predictions: Sequence[Prediction], accuracy: float) -> dict[str, Any]:
    top, right = outcomes(predictions)
    picked = _one_a_cluster(predictions)
    ranked, counts = np.sort(top[picked])[::-1], _counts(len(picked), accuracy)
    sizes = {"rows": len(predictions), "clusters": len(picked)}
    for count in counts:
        threshold = math.nextafter(ranked[count], math.inf)
        handled = top >= threshold
        tried, hits = handled[picked].sum(), (handled & right)[picked].sum()
        bound = float(betaincinv(hits, tried - hits + 1, RISK / len(counts))) if hits else 0.0
        # The bound counts each cluster once; a few large ones that go wrong must not hide behind it.
        if bound >= accuracy and (observed := float(right[handled].mean())) >= accuracy:
            share = 100 * int(handled.sum()) // len(handled)
            words = f"{share}%" if share else "under 1%"
            return {
                "threshold": threshold,
                "share": float(handled.mean()),
                "bound": bound,
                "observed": observed,
                **sizes,
                "sentence": f"handles {words} of rows at {_percent(accuracy)} or better",
            }
    cause = (
        f"no threshold is shown to reach {_percent(accuracy)} on {len(predictions):,} held-out rows"
        if counts
        else f"showing {_percent(accuracy)} takes at least {_fewest(accuracy, RISK) + 1:,} independent "
        f"held-out rows, and there are {len(picked):,}"
    )
    nothing = {"threshold": None, "share": 0.0, "bound": None, "observed": None}
    return {**nothing, **sizes, "sentence": f"every answer needs review: {cause}"}


def check_accuracy(accuracy: float) -> float:
    if not 0 < accuracy < 1:
        raise InputError(f"the wanted accuracy is {accuracy:g}; give a share between 0 and 1, such as 0.95")
    return accuracy


def fit_thresholds(predictions: Sequence[Prediction], accuracy: float = DEFAULT_ACCURACY) -> dict[str, Any]:
    """For each family under `questions`, and for all rows as one under `overall`, the lowest safe threshold.

    Give one prediction for each held-out row, from the model as it is packaged, with its temperatures.
    """
    check_accuracy(accuracy)
    return {
        "accuracy": accuracy,
        "confidence": 1 - RISK,
        "questions": {family: _fit(own, accuracy) for family, own in by_family(predictions).items()},
        "overall": _fit(predictions, accuracy),
    }


def threshold_table(trust: dict[str, Any], stored: Collection[str]) -> dict[str, float]:
    """`Spec.thresholds`, for a model that stores questions by these names.

    One that stores none gets the overall threshold. A family that holds several questions gets none: what
    is shown for their mixture is not shown for any one of them.
    """
    fitted = trust["questions"]
    fits = {} if stored else {"*": trust["overall"]}
    for family, fit in fitted.items():
        name = "decision" if family == DEFAULT_FAMILY and family not in stored else family
        is_mixed = f"{name}_2" in stored and f"{name}_2" not in fitted
        if name in stored and not is_mixed:
            fits[name] = fit
    return {name: fit["threshold"] for name, fit in fits.items() if fit["threshold"] is not None}
