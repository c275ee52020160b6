"""The precision check: how far bf16, fp16 and int8 move a model's probabilities from those of fp32."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from zoo.data.content import characters
from zoo.data.rows import Row
from zoo.hardware import fastest_dtype
from zoo.model.answers import softmax
from zoo.model.precision import most_exact
from zoo.model.spec import Agreement, Spec
from zoo.plugins import CheckError, Device
from zoo.plugins.hooks import Dtype
from zoo.plugins.manager import part
from zoo.plugins.questions import Floats
from zoo.plugins.specs import KINDS
from zoo.scoring.scorer import Scorer

CHECKED_ROWS, FEWEST_CHECKED_ROWS, CHECKED_CHARACTERS = 500, 32, 60_000
"""Long rows are checked in smaller numbers, or the check would take longer than training."""


def quick_precisions(device: Device) -> list[Dtype]:
    """The precisions, other than fp32, that a device runs without emulation."""
    used = (device.dtype, fastest_dtype(device.name))
    dtypes: list[Dtype] = [half for half in ("bf16", "fp16") if half in used]
    return [*dtypes, "int8"] if not device.is_gpu and part("runtime", "torch").has_int8() else dtypes


def check_precisions(
    scorer: Scorer, spec: Spec, rows: Sequence[Row], dtypes: Sequence[Dtype]
) -> dict[str, Agreement]:
    """The agreement of each precision with fp32, under the spec's temperatures, on the first of the rows.

    In the scorer's precision all the rows are asked for, since calibration has stored their logits as one.
    """
    if not rows or not dtypes or most_exact(spec, scorer.device).dtype != "fp32":
        return {}
    sizes = [
        characters(row.state) + (0 if row.question.key in spec.prompt.stored else row.question.characters)
        for row in rows[:CHECKED_ROWS]
    ]
    checked = rows[
        : max(FEWEST_CHECKED_ROWS, int(np.searchsorted(np.cumsum(sizes), CHECKED_CHARACTERS, "right")))
    ]

    def logits(dtype: Dtype) -> list[Floats | None]:
        asked = rows if dtype == scorer.device.dtype else checked
        return scorer.logits(asked, f"calibration in {dtype}", dtype)[: len(checked)]

    rough: dict[Dtype, list[Floats | None] | None] = {}
    for dtype in dtypes:
        try:
            rough[dtype] = logits(dtype)
        except CheckError:  # NaN, which changes every answer
            rough[dtype] = None
    exact = logits("fp32")  # last, so that it stays loaded for the probes
    answered = [row for row, values in zip(checked, exact, strict=True) if values is not None]
    return {
        dtype: Agreement(rows=len(answered), changed=len(answered))
        if found is None
        else agreement(spec, answered, _given(exact), _given(found), dtype == "int8")
        for dtype, found in rough.items()
        if answered
    }


def _given(logits: Sequence[Floats | None]) -> list[Floats]:
    return [values for values in logits if values is not None]


def agreement(
    spec: Spec, rows: Sequence[Row], exact: Sequence[Floats], rough: Sequence[Floats], refits: bool
) -> Agreement:
    """Compare two sets of logits. With `refits`, each type's temperature is first fitted to fp32's probabilities."""
    changed = sum(int(a.argmax() != b.argmax()) for a, b in zip(exact, rough, strict=True))
    factors, largest = {}, 0.0
    for kind in KINDS:
        pairs = [
            (softmax(a, temperature := spec.temperature(kind, bool(row.images))), b / temperature)
            for row, a, b in zip(rows, exact, rough, strict=True)
            if row.question.type == kind
        ]
        if pairs and refits:
            factors[kind] = _best_factor(pairs)
        for target, logits in pairs:
            largest = max(largest, float(np.abs(softmax(logits, factors.get(kind, 1.0)) - target).max()))
    return Agreement(rows=len(rows), changed=changed, largest_difference=largest, temperature_factors=factors)


def _best_factor(pairs: Sequence[tuple[Floats, Floats]]) -> float:
    def loss(factor: float) -> float:
        return -sum(float(target @ log_softmax(logits / factor)) for target, logits in pairs)

    best = float(minimize_scalar(loss, bounds=(0.5, 2), method="bounded").x)
    return best if loss(best) < loss(1) else 1.0
