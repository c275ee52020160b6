"""`zoo bench` runs and compares like with like. No test judges a time."""

import json
import runpy
from pathlib import Path

import pytest
import transformers

from tests import tiny
from tests.support import SHARED, needs_shared
from zoo.bench import run
from zoo.bench.processes import python, time_limit
from zoo.bench.training import peak_flops
from zoo.plugins import CheckError
from zoo.registry import read_registry
from zoo.scoring.timing import interleaved

ON_CPU = "--rounds", 1, "--precision", "fp32", "--device", "cpu"


def test_the_peer_gets_the_same_weights_and_gives_the_same_answers(cli, tmp_path):
    fields = {key: value for key, value in tiny.LLAMA.items() if isinstance(value, int)}
    table = "\n".join(f"{key} = {json.dumps(value)}" for key, value in fields.items())
    (tmp_path / "registry.toml").write_text(
        '[bases.big]\nsource = "nobody/nothing"\nplugin = "default"\n'
        "shape = { layers = 4, width = 32, parameters = 1, linear_parameters = 1 }\n"
        f'[bases.big.stand_in]\nmodel_type = "llama"\n{table}\n'
    )
    result = cli(
        "bench",
        "--base",
        "big",
        "--random",
        "--parts",
        "inference,serving",
        "--runtime",
        "torch",
        *ON_CPU,
        "--json",
    ).json
    big = result["bases"]["big"]
    assert list(big["inference"]["workloads"]) == ["short", "long", "many questions", "stream"]
    assert big["inference"]["workloads"]["long"]["tokens"] > 1400
    for workload in big["inference"]["workloads"].values():
        assert workload["ms"].keys() >= {"zoo", "zoo, compact", "peer"}
        assert workload["largest_difference"]["zoo"] < 1e-3
    assert big["serving"]["requests_a_second"].keys() == {"zoo", "peer", "decide_many"}


def test_a_model_that_the_peer_cannot_run_is_timed_alone(cli, checkpoint):
    shown = cli("bench", "--base", checkpoint("bert"), "--parts", "training", "--profile", *ON_CPU).out
    assert "The peer was not timed: the strands format cannot" in shown
    assert "rows/s" in shown and "matrix products" in shown


def test_a_side_that_dies_costs_only_its_own_part(cli, checkpoint, monkeypatch):
    def dying(*_):
        with python("a side", "-c", "input(); exit('no memory')") as process:
            process.ask(1)

    monkeypatch.setattr(run, "time_inference", dying)
    monkeypatch.setattr(run, "time_training", lambda *_: "timed")
    outcome = cli("bench", "--base", checkpoint("bert"), *ON_CPU, "--json", code=1)
    assert outcome.json["bases"]["bert"]["training"] == "timed"
    assert "bert, inference: a side stopped with exit code 1: no memory" in outcome.err


@needs_shared
@pytest.mark.parametrize(
    ("name", "folder"),
    {
        **{"qwen3.5-0.8b": "Qwen3.5-0.8B", "qwen3.5-2b": "Qwen3.5-2B"},
        **{"minicpm5-2b": "MiniCPM5-2B", "gemma-4-e2b": "gemma-4-E2B-it"},
    }.items(),
)
def test_stand_ins_have_the_layers_of_the_real_configs(name, folder):
    import torch

    def layers(config):
        config = config.get_text_config()
        with torch.device("meta"):
            shapes = {
                key: weight.shape
                for key, weight in transformers.AutoModel.from_config(config).layers.named_parameters()
            }
        return shapes, getattr(config, "layer_types", None), getattr(config, "sliding_window", None)

    stand_in = transformers.AutoConfig.for_model(**read_registry().bases[name].stand_in)
    assert layers(stand_in) == layers(transformers.AutoConfig.from_pretrained(SHARED / "configs" / folder))


@pytest.mark.parametrize(
    ("card", "peak"),
    {
        **{"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H100 PCIe": 756e12, "NVIDIA GH200 480GB": 989e12},
        **{
            "NVIDIA A100-SXM4-80GB": 312e12,
            "NVIDIA RTX A1000": None,
            "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        },
    }.items(),
)
def test_a_card_is_known_by_whole_words(card, peak):
    assert peak_flops(card) == peak


def test_a_side_that_hangs_is_ended_at_its_time_limit():
    hanging = python("a side", "-c", "input(); input()")
    with time_limit(0.2), hanging as process, pytest.raises(CheckError, match="a side ran out of time"):
        process.ask(1)


def test_the_gpu_report_gives_every_other_figure_when_a_part_fails(monkeypatch, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))

    def prepare(report, base):
        if base == "gemma-4-e2b":
            raise OSError("no room")
        report.subjects[base] = None
        return "done"

    for part in ("tests", "recipe", "latency"):
        monkeypatch.setattr(script["Report"], part, lambda *_: "a figure")
    monkeypatch.setattr(script["Report"], "prepare", prepare)
    monkeypatch.setattr(script["Report"], "training", lambda _, base: {"minicpm5-2b": "a figure"}[base])
    assert script["main"](["--device", "cpu", "--minutes", "1e4"]) == 1
    shown = capsys.readouterr().out
    assert shown.count("a figure") == 6 and "Failed: gemma-4-e2b, making it; qwen3.5-2b, training." in shown


def test_jobs_take_turns_going_first():
    calls = []
    seconds = interleaved(
        {name: lambda value, name=name: calls.append(f"{name}{value}") for name in "ab"}, [1, 2]
    )
    assert (calls, len(seconds["a"])) == (["a1", "b1", "a1", "b1", "b2", "a2"], 2)


def test_each_runtime_is_timed_beside_the_bare_torso(cli, checkpoint):
    result = cli("bench", "--base", checkpoint("bert"), "--parts", "runtimes", *ON_CPU, "--json").json
    lengths = result["bases"]["bert"]["runtimes"]["lengths"]
    assert list(lengths) == ["16", "48", "128", "512"]
    assert lengths["16"]["ms"].keys() >= {"zoo, torch, fp32", "zoo, onnx, int8", "bare, openvino, fp32"}
    assert lengths["512"]["of_goal"].keys() == {"fp32", "int8"}
