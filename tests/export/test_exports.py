"""An export as a package: what it holds, what it can do, and what is refused."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest

import zoo
from tests.support import QUESTIONS, ROOT, probabilities, toy_rows, write_lines
from zoo.export import fusing
from zoo.packages.loading import find_model
from zoo.packages.sums import write_sums

REQUESTS = [{"state": row["state"], "questions": QUESTIONS} for row in toy_rows(12, seed=5)]


def test_an_export_answers_as_its_model_does(exported):
    package, export, _ = exported
    model = zoo.load(export)
    assert (model.runtime_name, model.device.dtype) == ("onnx", "fp32")
    for found, expected in zip(
        model.decide_many(REQUESTS), zoo.load(package).decide_many(REQUESTS), strict=True
    ):
        assert probabilities(found) == pytest.approx(probabilities(expected), abs=1e-5)
        assert [a.needs_review for a in found.answers.values()] == [
            a.needs_review for a in expected.answers.values()
        ]
        assert found.digest == find_model(export).digest
    assert find_model(export).record["exported_from"] == find_model(package).digest
    assert pickle.loads(pickle.dumps(model)).decide_many(REQUESTS) == model.decide_many(REQUESTS)


def test_the_other_commands_take_an_export(exported, cli):
    package, export, _ = exported
    assert cli("verify", export, "--json").json["probes"] == 6
    cli("add", export, "--name", "shipped")
    cli("show", "shipped")
    cli("pack", "shipped", "--out", "shipped.tar")
    rows = write_lines("rows.jsonl", toy_rows(30, seed=7))
    found, expected = (cli("eval", model, rows, "--json").json for model in ("shipped.tar", package))
    assert found["nll"] == pytest.approx(expected["nll"], abs=1e-4)
    for command in (["calibrate", export, rows], ["pack", export, "--format", "onnx", "--out", "again"]):
        assert "is an ONNX export" in cli(*command, code=2).err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runtime": "torch"}, "the runtime torch cannot run"),
        ({"runtime": "onnx", "precision": "bf16"}, "onnx has no bf16; openvino has"),
        ({"device": "cuda"}, "on a CPU only"),
        ({"runtime": "onxx"}, "onnx"),
    ],
)
def test_what_an_export_cannot_do_is_refused(exported, options, cause):
    with pytest.raises(zoo.InputError, match=cause):
        zoo.load(exported[1], **options)


def test_no_path_of_this_machine_is_in_an_export(exported, checkpoint):
    for file in exported[1].iterdir():
        for path in (checkpoint("bert").parent, ROOT, sys.prefix):
            assert str(path).encode() not in file.read_bytes(), file.name


def test_a_damaged_or_newer_export_is_refused(exported, tmp_path):
    damaged, newer = (shutil.copytree(exported[1], tmp_path / name) for name in ("damaged", "newer"))
    with (damaged / "model.onnx.data").open("r+b") as file:
        file.write(b"1234")
    with pytest.raises(zoo.InputError, match=r"model\.onnx\.data is damaged"):
        zoo.load(damaged)
    (newer / "graph.json").write_text(
        json.dumps(json.loads((newer / "graph.json").read_text()) | {"format": 2})
    )
    write_sums(newer)
    with pytest.raises(zoo.InputError, match=r"graph\.json: 'format'.*upgrade"):
        zoo.load(newer)


def test_a_graph_that_is_wrong_only_on_long_texts_is_not_written(trained, monkeypatch, tmp_path):
    wrong = fusing.TREE_ATTENTION.replace("part_v = Gather(v,", "part_v = Gather(k,")
    monkeypatch.setattr(fusing, "TREE_ATTENTION", wrong)
    with pytest.raises(
        zoo.InputError, match=r"up to (2[6-9]|[3-9]\d)\d tokens, its graph's logits differ from torch's"
    ):
        zoo.pack(trained("bert", layout="separate"), "export", format="onnx")
    assert not (tmp_path / "export").exists()


def test_a_base_that_scores_options_itself_is_refused(checkpoint):
    with pytest.raises(zoo.InputError, match="cannot be exported to ONNX: its base scores each option"):
        zoo.pack(checkpoint("t5"), "export", format="onnx")


def test_neither_torch_nor_any_telemetry_is_loaded(exported, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    program = """
import os, sys, zoo
switch = []
sys.addaudithook(lambda event, args: event == "import" and args[0].startswith("onnxruntime") and switch.append(
    os.environ.get("ORT_DISABLE_TELEMETRY")))
model = zoo.load(sys.argv[1], runtime="openvino", precision="fp32")
model.decide("a ball", {"q": {"type": "noul", "instructions": "a"}})
print(set(switch), sorted({"torch", "openvino", "openvino_telemetry"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program, exported[1]], capture_output=True, text=True)
    assert done.stdout == "{'1'} ['openvino']\n", done.stderr
