"""Every route to a package gives it temperatures, checks, thresholds, probes and a record of seen rows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import zoo
from tests.support import QUESTIONS, toy_rows, write_lines
from zoo.data.rows import Row, read_rows
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.model.spec import Agreement
from zoo.packages.loading import find_model
from zoo.packages.sums import write_sums
from zoo.packages.writing import write_files
from zoo.plugins.manager import part
from zoo.plugins.questions import Question
from zoo.scoring.agreement import agreement
from zoo.scoring.scorer import Scorer, row_logits
from zoo.training.temperatures import Scored, Temperatures, fit_temperatures

LEARNS = {"lr": 0.01, "max_steps": 100, "head_dim": 16, "lora_rank": 4, "lora_alpha": 8, "init_seed": 0}
QUICK = {"max_steps": 1, "rows_per_step": 4, "layers": 1}
NOUL = Question("noul", "ok")


@pytest.fixture(scope="module")
def learnt_home(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("learnt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_HOME", str(root / "home"))
        data = write_lines(root / "train.jsonl", toy_rows(600))
        assert zoo.train(checkpoint("llama"), data, "m", set=LEARNS, accuracy=0.7)["recommended"]
    return root / "home"


@pytest.fixture
def learnt(learnt_home, home):
    """The model `m`, which has learnt the toy rows and has thresholds for an accuracy of 0.7."""
    shutil.copytree(learnt_home, home, dirs_exist_ok=True)
    return find_model("m")


@pytest.fixture
def with_bf16(monkeypatch):
    monkeypatch.setattr("zoo.hardware.has_bf16", lambda _: True)


def spec_of(name):
    return find_model(name).weights.spec


def folder(name, **splits):
    Path(name).mkdir()
    for split, rows in splits.items():
        write_lines(f"{name}/{split}.jsonl", rows)
    return name


@pytest.mark.parametrize("route", ["calibrate", "soup"])
def test_thresholds_are_refitted_at_the_model_s_accuracy_or_another(cli, learnt, route):
    data = write_lines("new.jsonl", toy_rows(150, seed=1))
    command = ["calibrate", "m", data] if route == "calibrate" else ["soup", "m", "m", "--data", data]
    assert "at 70% or better" in cli(*command, "--name", "same").out
    assert (spec_of("same").accuracy, spec_of("same").thresholds.keys()) == (0.7, QUESTIONS.keys())
    assert spec_of("same").thresholds != learnt.weights.spec.thresholds
    said = cli(*command, "--name", "strict", "--accuracy", "0.99").out
    assert (spec_of("strict").accuracy, spec_of("strict").thresholds) == (0.99, {})
    assert "every answer needs review" in said and "is within reach" in said


def test_a_question_with_no_new_rows_keeps_its_threshold_while_its_temperature_stands(learnt):
    data = write_lines("new.jsonl", [row for row in toy_rows(150, seed=1) if row["family"] == "ball"])
    zoo.calibrate("m", data, "new")
    old, new = learnt.weights.spec.thresholds, spec_of("new").thresholds
    assert (new["colour"], new["size"]) == (old["colour"], old["size"]) and new["ball"] != old["ball"]
    flipped = [row | {"label": not row["label"]} for row in toy_rows(150, seed=2) if row["family"] == "ball"]
    result = zoo.calibrate("m", write_lines("flipped.jsonl", flipped), "wrong")
    assert "ball" not in spec_of("wrong").thresholds and "to ball now needs review" in result["faults"][-1]


def noul_rows(golds, start=0):
    rows = [Row(str(n), f"state {n}", NOUL, int(gold)) for n, gold in enumerate(golds, start)]
    return Scored(rows, [np.array([0.0, 2.0])] * len(rows))


def test_a_temperature_is_never_replaced_by_one_that_is_worse_on_the_checking_half():
    old, sure, unsure = (
        Temperatures({"noul": 0.329}),
        noul_rows([1] * 100),
        noul_rows(np.arange(100) % 3 > 0, 100),
    )
    at_the_edge, faults = fit_temperatures(sure, old, sure)
    assert at_the_edge == old and "so it stays 0.329" in faults[0]
    assert fit_temperatures(unsure, old, sure)[0] == old
    assert fit_temperatures(unsure, old, unsure)[0].text["noul"] > 1.5


def test_a_class_that_is_no_option_moves_no_temperature():
    rows = noul_rows(np.arange(100) % 3 > 0)
    more = Scored(*([*a, *b] for a, b in zip(rows, noul_rows([-1] * 50, 100), strict=True)))
    assert fit_temperatures(more) == fit_temperatures(rows)


@pytest.mark.parametrize("route", ["train", "bakeoff", "folds", "calibrate", "soup"])
def test_every_route_checks_each_precision_and_stores_probes_in_fp32(checkpoint, trained, with_bf16, route):
    data, base = write_lines("rows.jsonl", toy_rows(30, seed=1)), checkpoint("llama")
    {
        "train": lambda: zoo.train(base, data, "made", set=QUICK),
        "bakeoff": lambda: zoo.run_bakeoff(data, base=base, name="made", set=QUICK),
        "folds": lambda: zoo.run_bakeoff(data, base=base, name="made", set=QUICK, folds=2),
        "calibrate": lambda: zoo.calibrate(trained("llama"), data, "made"),
        "soup": lambda: zoo.soup([trained("llama"), trained("llama", 1)], "made", data=data),
    }[route]()
    made = find_model("made")
    checks = made.weights.spec.precisions
    assert checks.keys() == ({"bf16", "int8"} if part("runtime", "torch").has_int8() else {"bf16"})
    assert all(check.rows and check.largest_difference > 0 for check in checks.values())
    assert json.loads((made.folder / "probes.json").read_bytes())["precision"] == "fp32"
    verified = zoo.verify("made", precision="fp32")
    assert (verified["tolerance"], made.weights.spec.accuracy) == (0.002, 0.95)
    assert verified["largest_difference"] < 1e-4


def test_a_model_made_in_bf16_fails_its_probes_at_seven_tenths_of_its_adapter(checkpoint):
    data = write_lines("rows.jsonl", toy_rows(60))
    zoo.train(checkpoint("llama"), data, "m", set={"max_steps": 4, "lr": 0.01}, precision="bf16")
    copy = Path(shutil.copytree(find_model("m").folder, "copy"))
    path = copy / "adapter" / "adapter_model.safetensors"
    save_file({key: value * (0.7 if "lora_B" in key else 1) for key, value in load_file(path).items()}, path)
    write_sums(copy)
    with pytest.raises(zoo.CheckError, match=r"0\.002 is allowed"):
        zoo.verify(copy, precision="fp32")


def test_the_check_passes_flipped_ties_and_fails_a_large_error_that_flips_nothing(trained):
    spec = find_model(trained("llama")).weights.with_spec(temperatures={}).spec
    rows = noul_rows([0] * 100).rows
    ties = agreement(spec, rows, [np.array([0, 0.02])] * 100, [np.array([0, -0.024])] * 100, refits=False)
    moved = agreement(spec, rows, [np.array([0, 1.0])] * 100, [np.array([0, 0.773])] * 100, refits=False)
    assert (ties.changed, round(ties.largest_difference, 3), ties.passes("bf16")) == (100, 0.011, True)
    assert (moved.changed, round(moved.largest_difference, 3), moved.passes("bf16")) == (0, 0.047, False)


@pytest.mark.parametrize(
    ("error", "auto"), [(0.02, "bf16"), (0.047, "fp32"), (0.051, "fp32"), (None, "fp32")]
)
def test_a_precision_that_failed_is_left_with_a_word_or_refused(cli, trained, with_bf16, error, auto):
    check = Agreement(rows=500, changed=500 if error is None else 0, largest_difference=error)
    weights = find_model(trained("llama")).weights.with_spec(precisions={"bf16": check, "int8": check})
    Path(f"model-{error}").mkdir()
    write_files(place := Path(f"model-{error}"), weights, {"scores": {}})
    said = cli("decide", place, write_lines("in.jsonl", [{"state": "a"}])).err
    assert (zoo.load(place).device.dtype, "runs in fp32" in said) == (auto, auto == "fp32")
    assert zoo.load(place, precision="bf16").device.dtype == "bf16"
    if error in (0.051, None):
        with pytest.raises(zoo.CheckError, match="failed its check"):
            zoo.load(place, precision="int8")
    with pytest.raises(zoo.CheckError, match="zoo calibrate"):
        Decider(weights.with_spec(precisions={}), choose_device("cpu", "int8"))


def test_calibrate_never_fits_on_a_test_split_and_its_own_rows_become_seen(cli, learnt):
    new, test = toy_rows(60, seed=1), toy_rows(30, seed=2)
    assert "never fitted on" in cli("calibrate", "m", folder("old", train=toy_rows(3), test=test), code=2).err
    assert "never fitted on" in cli("calibrate", "m", folder("only", test=test), code=2).err
    result = zoo.calibrate("m", folder("d", train=new, test=test), "new")
    assert result["fitted_rows"] + result["checked_rows"] == 60
    assert result["temperatures"] == zoo.calibrate("m", "d/train.jsonl")["temperatures"]
    assert result["trust"]["overall"]["rows"] == 90
    found = zoo.evaluate("new", write_lines("all.jsonl", new + test))
    assert (found["n"], found["overlap"]) == (30, 60)
    assert zoo.calibrate("new", "d")["overlap"] == 0, "rows that calibrated a model may do so again"


def test_a_bakeoff_s_winner_has_seen_all_but_the_test_rows(checkpoint):
    data = write_lines("rows.jsonl", toy_rows(60))
    zoo.run_bakeoff(data, base=checkpoint("llama"), name="m", set=QUICK)
    found = zoo.evaluate("m", data)
    assert (found["n"], found["overlap"]) == (6, 54)


def test_the_overlap_of_a_model_from_elsewhere_is_unknown_even_after_calibration(cli, trained):
    first, second = toy_rows(30, seed=1), toy_rows(9, seed=2)
    outcome = cli("eval", trained("llama"), write_lines("both.jsonl", first + second), "--json")
    assert outcome.json["overlap"] is None and "cannot be known" in outcome.err
    zoo.calibrate(trained("llama"), write_lines("first.jsonl", first), "here")
    found = zoo.evaluate("here", "both.jsonl")
    assert (found["n"], found["overlap"]) == (9, None)


def test_calibrate_and_soup_read_a_table_by_its_columns(cli, trained):
    Path("t.csv").write_text(
        "note,ball\n" + "".join(f"{n} a {('box', 'ball')[n % 2]},{n % 2}\n" for n in range(20))
    )
    columns, model = ["--text", "note", "--label", "ball", "--json"], trained("llama")
    assert cli("calibrate", model, "t.csv", *columns).json["fitted_rows"] == 10
    assert list(
        cli("soup", model, model, "--name", "s", "--data", "t.csv", *columns).json["temperatures"]
    ) == ["noul"]
    assert "no --data" in cli("soup", model, model, "--name", "t", *columns, code=2).err


def test_a_model_that_loses_to_the_commonest_answer_is_not_recommended(cli, checkpoint):
    """It learns to say yes, and the test rows say no."""
    rows = [{"state": f"row {n}", "question": QUESTIONS["ball"], "label": n < 40} for n in range(60)]
    data = folder("d", train=rows[:40], test=rows[40:])
    options = ["--base", checkpoint("llama"), "--set", "max_steps=10", "--set", "lr=0.01"]
    for command in (["train", "--data", data, "--name", "a"], ["bakeoff", data, "--name", "b"]):
        said = cli(*command, *options).out
        assert "not recommended" in said and "Use it" not in said


def test_rows_that_share_a_state_go_in_one_request_and_are_refused_one_by_one(trained, monkeypatch):
    rows = [
        replace(row, state=f"state {n % 2}")
        for n, row in enumerate(read_rows(write_lines("r.jsonl", toy_rows(6))))
    ]
    decider, sizes, prepare = zoo.load(trained("llama")), [], Decider.prepare
    alone = [row_logits(decider, [row], lambda _: None)[0] for row in rows]
    monkeypatch.setattr(
        Decider, "prepare", lambda self, raw: sizes.append(len(raw.questions)) or prepare(self, raw)
    )
    scorer = Scorer.of(find_model(trained("llama")), choose_device())
    assert np.concatenate(scorer.logits(rows)) == pytest.approx(np.concatenate(alone), abs=1e-4)
    assert sizes == [3, 3]
    *answered, refused = scorer.logits([*rows, replace(rows[0], question=Question("noul", "long " * 3000))])
    assert refused is None and np.concatenate(answered) == pytest.approx(np.concatenate(alone), abs=1e-4)


@pytest.mark.parametrize(
    ("more", "recipe"),
    [({}, "classify"), ({"recipe": "probe"}, "probe"), ({"set": {**QUICK, "lora_rank": 2}}, "quick")],
)
def test_a_table_s_model_is_finalized_under_its_recipe(checkpoint, more, recipe):
    Path("t.csv").write_text(
        "item,ball\n" + "".join(f"{n} a {('box', 'ball')[n % 2]},{n % 2}\n" for n in range(30))
    )
    options = {"text": "item", "label": "ball", "set": QUICK, **more}
    zoo.train(checkpoint("bert"), "t.csv", "a", **options)
    zoo.run_bakeoff("t.csv", base=checkpoint("bert"), name="b", **options)
    row = {"question": spec_of("a").questions["ball"], "label": True}
    states = [
        write_lines(f"{n}.jsonl", [{**row, "state": state}])
        for n, state in enumerate(["new", {"item": "new"}])
    ]
    for name in "ab":
        assert find_model(name).record["recipe"] == recipe
        assert zoo.verify(name)["largest_difference"] < 1e-4
        assert len({zoo.evaluate(name, data)["nll"] for data in states}) == 1
