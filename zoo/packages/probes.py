"""Probe requests: made-up requests that a package stores with their answers, and that `zoo verify` replays."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zoo.data.rows import Row
from zoo.files import write_json
from zoo.inference.decider import Decider
from zoo.model.precision import most_exact
from zoo.plugins import CheckError, Device, InputError
from zoo.plugins.questions import DECIMALS, Question

if TYPE_CHECKING:
    from zoo.model.weights import Weights

PROBES = "probes.json"
TOLERANCE = {"fp32": 0.002, "bf16": 0.08, "fp16": 0.08, "int8": 0.08}

# Made up, so that no training row travels with a package.
STATES = ("My order came late, but the shoes are lovely.", {"item": "kettle", "status": "broken"})
QUESTIONS = {
    "complaint": {"type": "noul", "instructions": "Is this a complaint?"},
    "topic": {
        "type": "choice",
        "instructions": "Pick a topic.",
        "criteria": {"delivery": None, "fault": "broken"},
    },
    "mood": {"type": "score", "instructions": "How good?", "criteria": ["bad", "mixed", "good"]},
}
PROBE_ROWS = [
    Row("probe", state, Question.parse(question), 0, name)
    for state in STATES
    for name, question in QUESTIONS.items()
]


class Probes(NamedTuple):
    """A model's answers to `PROBE_ROWS`."""

    precision: str
    probabilities: Sequence[Sequence[float] | None]
    """As a reply shows them or, for a yes/no question, for both outcomes. None stands for a refusal."""

    @classmethod
    def of(cls, weights: "Weights", device: Device | None = None) -> "Probes":
        """Load the model in fp32, if that fits, and ask it."""
        from zoo.hardware import choose_device

        return cls.asking(Decider(weights, most_exact(weights.spec, device or choose_device())))

    @classmethod
    def asking(cls, decider: Decider) -> "Probes":
        def answer(row: Row) -> list[float] | None:
            try:
                return _probabilities(decider, _request(row))
            except InputError:
                return None

        return cls(decider.device.dtype, [answer(row) for row in PROBE_ROWS])

    def write(self, folder: Path) -> None:
        probes = [
            {
                "request": _request(row),
                "probabilities": np.round(
                    probs[-1:] if row.question.type == "noul" else probs, DECIMALS
                ).tolist(),
            }
            for row, probs in zip(PROBE_ROWS, self.probabilities, strict=True)
            if probs is not None
        ]
        write_json(folder / PROBES, {"precision": self.precision, "probes": probes})


def _request(row: Row) -> dict[str, Any]:
    return {"state": row.state, "questions": {row.family: row.question.dump()}}


def _probabilities(decider: Decider, request: dict[str, Any]) -> list[float]:
    (answer,) = decider.decide(**request).answers.values()
    return [answer.noul] if answer.type == "noul" else list(answer.probabilities.values())


def replay_probes(folder: Path, decider: Decider, may_be_empty: bool = False) -> dict[str, Any]:
    """Check that a model gives a folder's stored answers. An imported one stores none, and need only answer."""
    nothing = {"probes": 0, "largest_difference": None, "tolerance": None}
    if not (folder / PROBES).is_file():
        Probes.asking(decider)
        return nothing
    stored = json.loads((folder / PROBES).read_bytes())
    if not stored["probes"]:
        if may_be_empty:
            return nothing
        raise CheckError(f"{decider.name} has no probes to replay: none fitted its context window")
    tolerance = max(TOLERANCE[stored["precision"]], TOLERANCE[decider.device.dtype])
    gap = max(
        abs(now - then)
        for probe in stored["probes"]
        for now, then in zip(_probabilities(decider, probe["request"]), probe["probabilities"], strict=True)
    )
    if gap > tolerance:
        raise CheckError(
            f"{decider.name} does not give the answers in {folder / PROBES}: "
            f"a probability moved by {gap:.4f}, and {tolerance} is allowed"
        )
    return {"probes": len(stored["probes"]), "largest_difference": gap, "tolerance": tolerance}
