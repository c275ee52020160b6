"""The compiled runtimes in each precision, and how `auto` comes to use them."""

import json
import shutil

import numpy as np
import pytest

import zoo
from tests.support import QUESTIONS, probabilities, toy_rows, wait_for
from zoo.inference import upgrading
from zoo.parts import openvino_runtime, rounding

REQUESTS = [
    {"state": " ".join([row["state"]] * (1 + number % 7)), "questions": QUESTIONS}
    for number, row in enumerate(toy_rows(20, seed=5))
]


def flat(model, requests=REQUESTS):
    return np.array([p for reply in model.decide_many(requests) for p in probabilities(reply).values()])


@pytest.fixture
def package(exported, home):
    """The package, in a home that has its graph and nothing compiled."""
    shutil.copytree(exported[2], home)
    return exported[0]


def set_checks(home, difference):
    for path in home.glob("runs/*/compiled/*/check.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"largest_difference": difference}))


@pytest.mark.parametrize(
    ("runtime", "precision", "bound"),
    [("onnx", "int8", 0.05), ("openvino", "int8", 0.05), ("openvino", "bf16", 0.02)],
)
def test_a_precision_is_within_its_bound_and_ignores_the_batch(exported, runtime, precision, bound):
    model = zoo.load(exported[1], runtime=runtime, precision=precision)
    together = flat(model)
    assert 1e-5 < np.abs(together - flat(zoo.load(exported[1]))).max() <= bound
    assert np.concatenate([flat(model, [request]) for request in REQUESTS]) == pytest.approx(
        together, abs=2e-6
    )


def test_a_quantiser_that_is_wrong_fails_the_check(exported, monkeypatch):
    rounded = rounding.Preparation.rounded
    monkeypatch.setattr(rounding.Preparation, "rounded", lambda self, matrix: rounded(self, matrix[::-1]))
    with pytest.raises(zoo.CheckError, match="failed its check in onnx"):
        zoo.load(exported[1], precision="int8")


def test_a_tree_too_long_for_one_block_runs_in_blocks(exported, monkeypatch):
    monkeypatch.setattr(openvino_runtime, "LONGEST", 256)
    long = [{"state": "a big red ball " * 100, "questions": QUESTIONS}]
    model = zoo.load(exported[1], runtime="openvino", precision="fp32")
    assert flat(model, long) == pytest.approx(flat(zoo.load(exported[0]), long), abs=1e-5)
    assert "_by_blocks" in vars(model.runtime)


def test_auto_compiles_nothing_for_a_few_answers_and_then_takes_what_is_compiled(package, home):
    model = zoo.load(package)
    flat(model), flat(model)
    assert model.runtime_name == "torch" and not list(home.glob("runs/*/compiled/*"))
    zoo.load(package, runtime="onnx")
    assert zoo.load(package).runtime_name == "onnx"
    assert zoo.load(package, runtime="torch").runtime_name == "torch"
    set_checks(home, 0.5)
    assert zoo.load(package).runtime_name == "torch"


def test_a_busy_model_changes_runtime_between_calls(package, monkeypatch):
    monkeypatch.setattr(upgrading, "BUSY_SECONDS", 0)
    model = zoo.load(package)
    before = flat(model)
    assert model.runtime_name == "torch"
    wait_for(lambda: flat(model, REQUESTS[:1]).any() and model.runtime_name != "torch")
    assert model.torso is None and flat(model) == pytest.approx(before, abs=1e-5)
    assert zoo.load(package).runtime_name == model.runtime_name


def test_a_long_job_waits_for_the_compiler(package, monkeypatch):
    monkeypatch.setattr(upgrading, "LONG_JOB_FLOPS", 1e6)
    model = zoo.load(package)
    model.decide("a ball", QUESTIONS)
    assert model.runtime_name == "torch"
    flat(model)
    assert model.runtime_name != "torch"


def test_bf16_that_the_hardware_chose_gives_way_to_fp32(package, home, monkeypatch):
    monkeypatch.setattr("zoo.plugins.cpu.has_bf16", lambda: True)
    assert zoo.load(package, runtime="openvino").device.dtype == "bf16"
    assert zoo.load(package, runtime="onnx").device.dtype == "fp32"
    for path in home.glob("runs/*/compiled/*/torso.xml"):
        (path.parent / "check.json").write_text('{"rows": 9, "changed": 0, "largest_difference": 0.03}')
    assert zoo.load(package, runtime="openvino").device.dtype == "fp32"
    assert zoo.load(package, runtime="openvino", precision="bf16").device.dtype == "bf16"


def test_auto_needs_no_home_that_it_can_write_to(exported, home):
    home.write_text("a file, so that no folder can be made there")
    assert zoo.load(exported[0]).runtime_name == "torch"
