"""Each family's graph against torch, on requests that the export's own check has not seen."""

import random

import numpy as np
import pytest

import zoo
from tests.architectures import FIELDS
from tests.support import QUESTIONS, probabilities
from tests.tiny import CONFIGS, TEXT, write_checkpoint
from zoo.conformance import tiny_checkpoint

MODELS = {
    "llama": {},
    "bert": {"layout": "separate"},
    "mpnet": {"head": "bilinear"},
    "modernbert": {},
    "t5": {},
    "deberta-v2": {},
    "gemma4": {},
    "qwen": {},
}
FEW_GEMMA_LAYERS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


@pytest.fixture
def package(trained, checkpoint, family):
    """Gemma has each kind of layer once, since tracing takes a second a layer. DeBERTa cannot pack."""
    folder = checkpoint("llama").with_name(family)
    if family == "gemma4":
        gemma = CONFIGS["gemma"]
        write_checkpoint(folder, family, gemma | {"text_config": gemma["text_config"] | FEW_GEMMA_LAYERS})
    elif family in FIELDS and family not in CONFIGS:
        tiny_checkpoint(folder, family, **FIELDS[family], max_position_embeddings=2048)
    return trained(family, **MODELS[family])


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
def test_both_runtimes_give_torchs_answers(package, family):
    folder, asked = package, requests(170)
    expected = flat(zoo.load(folder, runtime="torch").decide_many(asked))
    zoo.pack(folder, "export", format="onnx")
    if family == "qwen":
        with pytest.raises(zoo.InputError, match=r"cannot run in openvino.*LinearAttention"):
            zoo.load("export", runtime="openvino")
    for runtime in ["onnx"] if family == "qwen" else ["onnx", "openvino"]:
        model = zoo.load("export", runtime=runtime)
        assert model.torso is None
        assert flat(model.decide_many(asked)) == pytest.approx(expected, abs=1e-4)
        alone = flat(map(model.decide_many, asked[:4]))
        assert alone == pytest.approx(expected[: len(alone)], abs=1e-4)
    assert np.ptp(expected) > 0.1
