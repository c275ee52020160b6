"""`zoo train`, `zoo decide` and `zoo eval`, as a user runs them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zoo
from tests.support import QUESTIONS, probabilities, read_lines, toy_rows, write_lines
from zoo.data.rows import parse_row
from zoo.hardware import choose_device
from zoo.packages.loading import find_model
from zoo.packages.writing import write_files
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase
from zoo.registry.recipes import Settings
from zoo.training import trainer
from zoo.training.decision_module import DecisionModule
from zoo.training.sampler import draw

QUICK = {"max_steps": 4, "rows_per_step": 4}


@pytest.fixture
def data():
    return write_lines("toy.jsonl", toy_rows(60))


def adapter(name):
    return torch.cat([tensor.flatten() for tensor in find_model(name).weights.adapter.tensors.values()])


def test_a_model_learns_and_answers_by_name_in_a_new_process(cli, checkpoint):
    settings = ["--set", "max_steps=90", "--set", "lr=0.01", "--set", "head_lr=0.003"]
    data = write_lines("toy.jsonl", toy_rows(450))
    result = cli(
        "train",
        "--base",
        checkpoint("llama"),
        "--layers",
        2,
        "--data",
        data,
        "--name",
        "toy",
        *settings,
        "--json",
    ).json
    assert result["test"]["accuracy"] > 0.85
    requests = [
        {"state": "7.1 is a small blue box"},
        {"state": "x " * 3000},
        {"state": "a", "questions": {"q": QUESTIONS["size"]}},
    ]
    lines = "\n".join(map(json.dumps, requests)) + "\n\n{broken"
    done = subprocess.run(
        [sys.executable, "-m", "zoo", "decide", "toy"], input=lines, capture_output=True, text=True
    )
    first, refused, third, broken = map(json.loads, done.stdout.splitlines())
    assert probabilities(first) == pytest.approx(
        probabilities(zoo.load("toy").decide(**requests[0])), abs=0.02
    )
    assert (first["answers"]["colour"]["choice"], list(third["answers"])) == ("blue", ["q"])
    assert (
        "line 2" in refused["error"] and "context window" in refused["error"] and "line 5" in broken["error"]
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr


def test_python_cli_and_eval_give_the_same_calibrated_probabilities(cli, trained):
    weights = find_model(trained("llama")).weights
    Path("warm").mkdir()
    write_files(
        Path("warm"),
        weights.with_spec(temperatures={"noul": 0.5, "choice": 2.0, "score": 3.0}),
        {"scores": {}},
    )
    rows = [*toy_rows(3, seed=5), {**toy_rows(1, seed=6)[0], "state": "x " * 3000}]
    requests = [{"state": row["state"], "questions": {"q": row["question"]}} for row in rows[:3]]
    cli("decide", "warm", write_lines("in.jsonl", requests), "--out", "out.jsonl", "--precision", "fp32")
    found = cli(
        "eval",
        "warm",
        write_lines("rows.jsonl", rows),
        "--predictions",
        "p.jsonl",
        "--precision",
        "fp32",
        "--json",
    ).json
    warm, other = (
        zoo.load(name, precision="fp32").decide_many(requests) for name in ("warm", trained("llama"))
    )
    for python, line, saved, control in zip(
        warm, read_lines("out.jsonl"), read_lines("p.jsonl"), other, strict=False
    ):
        values = list(probabilities(python).values())
        assert list(probabilities(line).values()) == pytest.approx(values, abs=1e-5)
        assert saved["probs"][-len(values) :] == pytest.approx(values, abs=1e-5)
        assert list(probabilities(control).values()) != pytest.approx(values, abs=1e-4)
    assert (found.pop("overlap"), found["n"], found["coverage"]) == (None, 4, 0.75)
    assert cli("metrics", "p.jsonl", "--json").json == found
    assert "also an input" in cli("decide", "warm", "in.jsonl", "--out", "in.jsonl", code=2).err


def test_eval_counts_only_the_test_rows_as_held_out(checkpoint, data):
    result = zoo.train(checkpoint("llama"), data, "m", set=QUICK)
    found = zoo.evaluate("m", data)
    assert (found["n"], found["overlap"]) == (6, result["training"]["rows"] + 6)
    assert zoo.evaluate("m", data, include_trained=True)["n"] == 60


def test_a_rerun_is_reused_and_a_name_is_not_taken_silently(checkpoint, data):
    first = zoo.train(checkpoint("llama"), data, "m", set=QUICK)
    write_lines(data, toy_rows(60)[::-1])
    again = zoo.train(checkpoint("llama"), data, "m", set=QUICK)
    assert (first["reused"], again["reused"], again["candidate"]) == (False, True, first["candidate"])
    with pytest.raises(zoo.InputError, match="--replace"):
        zoo.train(checkpoint("llama"), data, "m", seed=1, set=QUICK)
    other = zoo.train(checkpoint("llama"), data, "m", seed=1, set=QUICK, replace=True)
    assert find_model("m").reference == other["candidate"] != first["candidate"]
    assert zoo.load(first["candidate"]).decide("a").answers != zoo.load("m").decide("a").answers


def test_changed_weights_or_labels_are_not_reused(checkpoint, data):
    from tests import tiny

    base = shutil.copytree(checkpoint("llama"), "base")
    zoo.train(base, data, "m", set=QUICK)
    write_lines(data, [row | {"label": True} if row["family"] == "ball" else row for row in toy_rows(60)])
    assert not zoo.train(base, data, "n", set=QUICK)["reused"]
    tiny.write_checkpoint(Path(base), "llama", seed=1)
    assert not zoo.train(base, data, "o", set=QUICK)["reused"]


def test_init_seed_sets_the_first_weights_and_seed_the_rest(checkpoint, data):
    for name, seed, init_seed in (("a", 0, 7), ("b", 1, 7), ("c", 0, 8)):
        zoo.train(
            checkpoint("llama"), data, name, seed=seed, set={**QUICK, "init_seed": init_seed, "lr": 1e-5}
        )
    assert 0 < (adapter("a") - adapter("b")).abs().max() < 1e-3 < (adapter("a") - adapter("c")).abs().max()


def test_an_interrupted_run_resumes_to_the_same_bits(checkpoint, data, monkeypatch, tmp_path):
    settings = {"max_steps": 6, "rows_per_step": 4, "lora_dropout": 0.2, "head_dropout": 0.2}
    whole = zoo.train(checkpoint("llama"), data, "m", set=settings)
    monkeypatch.setenv("ZOO_HOME", str(tmp_path / "second"))
    monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", -1)
    step, taken = trainer.Trainer.step, []

    def interrupted_once(self, draws, number, steps):
        taken.append(number)
        if taken == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return step(self, draws, number, steps)

    monkeypatch.setattr(trainer.Trainer, "step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        zoo.train(checkpoint("llama"), data, "m", set=settings)
    with pytest.raises(zoo.InputError, match="unknown model"):
        zoo.load("m")
    assert zoo.train(checkpoint("llama"), data, "m", set=settings)["candidate"] == whole["candidate"]
    assert taken == [0, 1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize(
    ("family", "layers"), [("llama", 2), ("qwen", 4), ("gemma", 17), ("bert", 2), ("t5", 2)]
)
def test_checkpointing_recomputes_the_same_gradients(checkpoint, monkeypatch, family, layers):
    from zoo.plugins.training_plan import TrainingPlan

    attend = (
        TrainingPlan.attend
    )  # a written-out Llama layer calls none of its modules, so attention is counted
    base, results = NamedBase.find(str(checkpoint(family)), read_registry()).pinned, []
    for checkpointing in (None, True):
        torch.manual_seed(0)
        student, calls = (
            DecisionModule(base, layers, Settings(checkpointing=checkpointing), choose_device("cpu", "fp32")),
            [],
        )
        for factor in student.trained.values():
            factor.data.normal_(0, 0.05)
        student.fit_to_memory(100)
        monkeypatch.setattr(
            TrainingPlan, "attend", lambda *given, calls=calls: calls.append(1) or attend(*given)
        )
        draws = [draw(parse_row(row, Path()), student.settings, "0") for row in toy_rows(3)]
        student.objective(draws, [student.prompt(sample) for sample in draws])([0, 1, 2]).backward()
        assert all(factor.grad.abs().max() > 0 for factor in student.trained.values())
        results.append(
            (torch.cat([factor.grad.flatten() for factor in student.trained.values()]), len(calls))
        )
    assert torch.allclose(results[0][0], results[1][0], atol=1e-5)
    assert results[1][1] == 2 * results[0][1] > 0


@pytest.mark.parametrize("family", ["qwen", "gemma", "bert"])
def test_training_in_bf16(checkpoint, data, family):
    result = zoo.train(
        checkpoint(family), data, "m", layers=3, set={"max_steps": 2, "rows_per_step": 2}, precision="bf16"
    )
    assert (result["training"]["dtype"], result["test"]["coverage"]) == ("bf16", 1)


def test_the_merged_adapter_equals_peft_s(trained, checkpoint, monkeypatch):
    from peft import PeftModel

    from tests import tiny

    monkeypatch.setattr("zoo.parts.torch_runtime.has_avx512", lambda: False)  # packed weights cannot be read
    plain = tiny.full_model(checkpoint("llama")).model
    before = plain.layers[1].mlp.up_proj.weight.clone()
    theirs = PeftModel.from_pretrained(plain, trained("llama") / "adapter").merge_and_unload().state_dict()
    ours = zoo.load(trained("llama"), precision="fp32").torso.model.state_dict()
    assert all(torch.allclose(ours[key], theirs[key], atol=1e-6) for key in theirs)
    assert not torch.allclose(ours["layers.1.mlp.up_proj.weight"], before, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "max_row=5"], "did you mean 'max_rows'"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--set", "lr=fast"], "got 'fast'"),
        (["--recipe", "quik"], "did you mean 'quick'"),
        (["--layers", 9], "has 4 layers"),
        (["--set", "window=3"], "context window"),
        (["--data", "absent.jsonl"], "absent.jsonl: no such file"),
        (["--precision", "fp8"], "unknown precision"),
        (["--name", "a/b"], "cannot be a name"),
    ],
)
def test_bad_arguments_exit_2(cli, checkpoint, data, arguments, message):
    outcome = cli(
        "train", "--base", checkpoint("llama"), "--data", data, "--name", "m", "--json", *arguments, code=2
    )
    assert message in outcome.err and outcome.out == ""


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_fused_update_has_the_values_and_gradients_of_peft_s_own(checkpoint, family):
    student = DecisionModule(
        NamedBase.find(str(checkpoint(family)), read_registry()).pinned, 1, Settings(), choose_device("cpu")
    )
    layer = student.torso.model.get_submodule(next(iter(student.weights().adapter.factors)))
    layer.lora_B.default.weight.data.normal_()
    inputs = torch.randn(2, 5, layer.in_features, requires_grad=True)
    leaves = [inputs, layer.lora_A.default.weight, layer.lora_B.default.weight]
    fused, plain = layer(inputs), type(layer).forward(layer, inputs)
    assert torch.allclose(fused, plain, atol=1e-4) and not torch.allclose(
        fused, layer.base_layer(inputs), atol=0.1
    )
    for ours, theirs in zip(
        *(torch.autograd.grad(out.square().sum(), leaves) for out in (fused, plain)), strict=True
    ):
        assert torch.allclose(ours, theirs, rtol=1e-3, atol=1e-2)
