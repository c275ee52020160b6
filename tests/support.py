"""Toy rows, and small helpers that tests share."""

import json
import random
import time
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the data in ../shared is not beside this checkout"
)

COLOURS, SIZES = ["red", "green", "blue"], ["small", "big", "large"]
QUESTIONS = {
    "ball": {"type": "noul", "instructions": "is it a ball"},
    "colour": {"type": "choice", "instructions": "which colour", "criteria": dict.fromkeys(COLOURS)},
    "size": {"type": "score", "instructions": "how big", "criteria": SIZES},
}


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def toy_rows(count, seed=0):
    """Rows of all three types, each with a state of its own, that a tiny random torso can learn."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        is_ball, colour, size = rng.random() < 0.5, rng.choice(COLOURS), rng.randrange(3)
        family = list(QUESTIONS)[number % 3]
        rows.append(
            {
                "id": f"toy-{seed}-{number}",
                "family": family,
                "state": f"{seed}.{number} is a {SIZES[size]} {colour} {'ball' if is_ball else 'box'}",
                "question": QUESTIONS[family],
                "label": {"ball": is_ball, "colour": colour, "size": size}[family],
            }
        )
    return rows


def write_lines(path, values):
    path = Path(path)
    path.write_text("".join(json.dumps(value) + "\n" for value in values), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def probabilities(reply):
    """A reply as one flat dict of (question, option) to probability."""
    answers = (reply if isinstance(reply, dict) else reply.model_dump())["answers"]
    return {
        (name, option): value
        for name, answer in answers.items()
        for option, value in answer.get("probabilities", {"true": answer.get("noul")}).items()
    }


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
