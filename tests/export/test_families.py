"""Each family's graph against torch, on requests that the export's own check has not seen."""

import random

import numpy as np
import pytest

import zoo
from tests.support import QUESTIONS, probabilities
from tests.tiny import TEXT

MODELS = {
    "llama": {"max_steps": 4},
    "bert": {"layout": "separate"},
    "mpnet": {"head": "bilinear"},
    "modernbert": {},
    "t5": {},
    "gemma": {},
    "qwen": {},
}


def requests(longest):
    """From one word to several blocks of attention, with one question or four, one of which has 40 options."""
    draw, words = random.Random(0), TEXT.split()
    many = {f"{a} {b}": None for a in words[:8] for b in words[8:13]}
    questions = {**QUESTIONS, "many": {"type": "choice", "instructions": "which", "criteria": many}}
    return [
        {"state": " ".join(draw.choices(words, k=count)), "questions": asked}
        for count in (1, 4, 6, 23, 110, longest)
        for asked in (questions, {"ball": QUESTIONS["ball"]})
    ]


def flat(replies):
    return np.array([value for reply in replies for value in probabilities(reply).values()])


@pytest.mark.parametrize("family", MODELS)
def test_both_runtimes_give_torchs_answers(trained, family):
    folder, asked = trained(family, **MODELS[family]), requests(170)
    expected = flat(zoo.load(folder, runtime="torch").decide_many(asked))
    zoo.pack(folder, "export", format="onnx")
    for runtime in ("onnx", "openvino"):
        model = zoo.load("export", runtime=runtime)
        assert model.torso is None
        assert flat(model.decide_many(asked)) == pytest.approx(expected, abs=1e-4)
        assert flat(map(model.decide_many, asked[:4])) == pytest.approx(expected[: len(flat(model.decide_many(asked[:4])))], abs=1e-4)
    assert np.ptp(expected) > 0.1
