"""How far bf16 and int8 agree with fp32 on a model's calibration rows. A package stores the result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from zoo.data.rows import Row
from zoo.data.splits import sample
from zoo.hardware import has_bf16
from zoo.kinds import KINDS
from zoo.model import int8
from zoo.model.answers import Floats, softmax
from zoo.model.spec import Agreement, Spec
from zoo.plugins import CheckError, Device
from zoo.plugins.hooks import Dtype
from zoo.scoring.scorer import Scorer

CHECKED_ROWS = 500
FP32_MEMORY = 0.6
"""The share of the device that the weights may take in fp32. A larger model is not checked."""


def check_precisions(scorer: Scorer, rows: Sequence[Row]) -> None:
    """Record in the scorer's weights the agreement of each precision that is quick on its device."""
    device = scorer.device
    dtypes: list[Dtype] = ["bf16"] if has_bf16(device.name) else []
    dtypes += ["int8"] if not device.is_gpu and int8.is_available() else []
    if not rows or not dtypes or not _fits_in_fp32(scorer.weights.spec, device):
        return
    own = dict(zip(map(id, rows), scorer.logits(rows, "calibration"), strict=True))
    rows = sample([row for row in rows if own[id(row)] is not None], CHECKED_ROWS)

    def logits(dtype: Dtype) -> list[Floats]:
        if dtype == device.dtype:
            found = [own[id(row)] for row in rows]
        else:
            scorer.release()
            other = Scorer(scorer.weights.on_trial(), scorer.key, replace(device, dtype=dtype), scorer.name)
            found = other.logits(rows, f"calibration in {dtype}")
        return [values for values in found if values is not None]

    checks = dict(scorer.weights.spec.precisions)
    exact = logits("fp32")
    for dtype in dtypes if rows else ():
        checks[dtype] = Agreement(rows=len(rows), changed=len(rows))
        with suppress(CheckError):  # NaN, which changes every answer
            checks[dtype] = agreement(scorer.weights.spec, rows, exact, logits(dtype), dtype == "int8")
    scorer.weights = scorer.weights.with_spec(precisions=checks)


def _fits_in_fp32(spec: Spec, device: Device) -> bool:
    """A checkpoint holds at least two bytes a weight."""
    if device.dtype != "bf16":
        return True
    return 2 * sum(path.stat().st_size for path in spec.base.files().weights) < FP32_MEMORY * device.memory


def agreement(
    spec: Spec, rows: Sequence[Row], exact: Sequence[Floats], rough: Sequence[Floats], refits: bool
) -> Agreement:
    """Each type's temperature is refitted to the probabilities of fp32, which are less noisy than labels."""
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
