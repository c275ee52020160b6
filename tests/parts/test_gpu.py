"""Each GPU path against fp32 on the CPU. `pytest -m gpu` runs these alone; they need no network."""

import numpy as np
import pytest
import torch

import zoo
from tests.parts.helpers import REQUESTS, error, logits, pinned
from tests.support import QUESTIONS, toy_rows, write_lines
from zoo.bases._deltanet import Use, kernel_fault
from zoo.hardware import choose_device, has_bf16
from zoo.plugins.gpu_plan import FLEX, VARLEN, Heads, works
from zoo.registry.recipes import Settings
from zoo.training.decision_module import DecisionModule

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
FAMILIES = ["llama", "bert", "t5", "qwen", "gemma"]


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_are_used_and_answer_as_the_cpu_does(trained, family):
    models = [zoo.load(trained(family), device=device, precision="fp32") for device in ("cuda", "cpu")]
    assert error(*map(logits, models)) < 1e-2
    for request in REQUESTS:
        found, expected = (np.concatenate(model.logits(model.prepare(request)[1])) for model in models)
        assert found == pytest.approx(expected, abs=1e-2)
    questions = {name: QUESTIONS[name] for name in ("ball", "size")}
    for request in REQUESTS[:4]:
        prompts = [model.prepare({**request, "questions": questions})[1] for model in models]
        found, expected = (np.concatenate(m.logits(own)) for m, own in zip(models, prompts, strict=True))
        assert found == pytest.approx(expected, abs=1e-2)
    graphed = models[0].runtime.network.encoder
    assert graphed.is_on and graphed.graphs


@pytest.mark.parametrize("family", FAMILIES)
def test_training_in_the_cards_dtype_learns(checkpoint, family):
    rows, settings = write_lines("toy.jsonl", toy_rows(300)), {"lr": 0.01, "head_dim": 16}
    scores = [
        zoo.train(
            checkpoint(family),
            rows,
            f"m{steps}",
            layers=2,
            set={**settings, "max_steps": steps},
            device="cuda",
        )
        for steps in (1, 150)
    ]
    before, after = (
        zoo.evaluate(result["candidate"], rows, include_trained=True)["nll"] for result in scores
    )
    assert after < 0.8 * before


@pytest.mark.parametrize("family", ["llama", "qwen", "gemma"])
def test_compiled_parts_pass_their_check(checkpoint, family):
    assert DecisionModule(pinned(checkpoint(family)), 4, Settings(), choose_device("cuda")).compile()


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        (VARLEN, Heads(16, 2, 128, 128, 128**-0.5)),
        (VARLEN, Heads(8, 2, 256, 256, 256**-0.5)),
        (FLEX, Heads(16, 2, 128, 128, 128**-0.5)),
        (FLEX, Heads(8, 1, 512, 512, 1.0)),
    ],
)
def test_attention_kernels_pass_their_check_at_the_real_heads(name, heads):
    if not has_bf16("cuda"):
        pytest.skip("this card is too old for these kernels")
    assert works(name, heads, True, torch.bfloat16, torch.device("cuda:0"), True)


def test_the_delta_rule_kernel_passes_its_check():
    pytest.importorskip("fla")
    assert (
        kernel_fault(Use((16, 128), (16, 128), torch.bfloat16, torch.device("cuda:0"), trains=True)) is None
    )
