"""From logits to the answers of the wire protocol."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from zoo.data.questions import Question

Floats = NDArray[np.floating]
DECIMALS = 6


class NoulAnswer(BaseModel):
    type: Literal["noul"] = "noul"
    noul: float


class ChoiceAnswer(BaseModel):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]


class ScoreAnswer(BaseModel):
    type: Literal["score"] = "score"
    score: float
    confidence: float
    legend: dict[str, Any]
    probabilities: dict[str, float]


Answer = NoulAnswer | ChoiceAnswer | ScoreAnswer


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int


class Reply(BaseModel):
    model: str
    answers: dict[str, Answer]
    usage: Usage


def softmax(logits: Floats, temperature: float = 1.0) -> Floats:
    exponentials = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    return exponentials / exponentials.sum()


def answer(question: Question, probs: Floats, ordinal_smoothing: float = 0.0) -> Answer:
    rounded = dict(zip(question.names, probs.round(DECIMALS).tolist(), strict=True))
    if question.type == "noul":
        return NoulAnswer(noul=rounded["true"])
    count = len(probs)
    if question.type == "choice":
        confidence = (count * probs.max() - 1) / (count - 1) if count > 1 else 1.0
        return ChoiceAnswer(
            choice=question.names[probs.argmax()], confidence=_unit(confidence), probabilities=rounded
        )
    # Confidence falls with the spread of the levels, so two opposite peaks are not a sure middle.
    levels = np.arange(count)
    score = float(probs @ levels)
    spread, widest, floor = np.sqrt(probs @ (levels - score) ** 2), (count - 1) / 2, ordinal_smoothing**0.5
    confidence = (widest - spread) / (widest - floor) if widest > floor else float(spread <= floor)
    legend = dict(zip(question.names, question.criteria, strict=True))
    return ScoreAnswer(
        score=round(score, DECIMALS), confidence=_unit(confidence), legend=legend, probabilities=rounded
    )


def _unit(value: float) -> float:
    return round(min(max(float(value), 0.0), 1.0), DECIMALS)
