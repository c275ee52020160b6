"""Each command that takes `--precision`, run with its default on a CPU that has bf16, as current ones do.

Where the CPU lacks the instructions, torch emulates them.
"""

import math
import shutil
from pathlib import Path

import pytest
import torch
import typer

import zoo
from tests.interfaces import served_replies
from tests.packages.editing import edit_manifest
from tests.support import QUESTIONS, probabilities, read_lines, toy_rows, write_lines
from zoo.cli import app

BRIEF = {"max_steps": 2, "rows_per_step": 4, "head_dim": 16}
SET = [part for key, value in BRIEF.items() for part in ("--set", f"{key}={value}")]
REQUEST = {"state": "a big red ball", "questions": QUESTIONS}
COMMANDS = {
    "train": ["--base", "CAUSAL", "--data", "rows.jsonl", "--name", "new", *SET],
    "bakeoff": [
        *["table.csv", "--text", "text", "--label", "colour", "--name", "new", "--set", "max_steps=2"],
        *["--base", "CAUSAL", "--base", "ENCODER", "--seeds", "0", "--folds", "2", "--untrained"],
    ],
    "rank": ["rows.jsonl", "--base", "ENCODER", "--base", "CAUSAL"],
    "sweep": ["--base", "ENCODER", "--data", "rows.jsonl", "--depths", "1,2", *SET],
    "teach": ["CAUSAL", "rows.jsonl", "--max-rows", "6", "--out", "taught.jsonl"],
    "calibrate": ["FIRST", "rows.jsonl"],
    "soup": ["FIRST", "SECOND", "--dense", "--data", "rows.jsonl", "--name", "new"],
    "eval": ["FIRST", "rows.jsonl"],
    "verify": ["FIRST", "--precision", "bf16"],  # its default is fp32
}
TESTED_APART = {"decide", "serve", "bench"}


@pytest.fixture(scope="module", autouse=True)
def cpu_with_bf16(cpu_without_bf16):
    found = torch.cpu.get_capabilities() | {"avx512_bf16": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: found)
        patch.setattr("zoo.plugins.cpu.has_bf16", lambda: True)
        yield


@pytest.fixture(scope="module")
def paths(cpu_with_bf16, checkpoint, tmp_path_factory):
    """What the capitals in `COMMANDS` stand for."""
    root, found = (
        tmp_path_factory.mktemp("bf16"),
        {"CAUSAL": checkpoint("llama"), "ENCODER": checkpoint("bert")},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_HOME", str(root))
        rows = write_lines(root / "rows.jsonl", toy_rows(60))
        for seed, name in enumerate(["FIRST", "SECOND"]):
            zoo.train(found["CAUSAL"], rows, name.lower(), seed=seed, set=BRIEF, device="cpu")
            found[name] = zoo.pack(name.lower(), root / name)["path"]
    return found


@pytest.fixture
def dtypes(paths):
    """The dtypes of what modules have put out."""
    found = set()

    def note(module, inputs, output):
        found.add(getattr(output, "dtype", None))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield found


def numbers(value):
    if isinstance(value, dict | list):
        return [
            number
            for item in (value.values() if isinstance(value, dict) else value)
            for number in numbers(item)
        ]
    return [value] if isinstance(value, float) else []


def test_every_command_that_takes_a_precision_is_tested_here():
    def taking_precision(command, path):
        if any("--precision" in parameter.opts for parameter in command.params):
            yield " ".join(path)
        for name, inner in getattr(command, "commands", {}).items():
            yield from taking_precision(inner, [*path, name])

    assert set(taking_precision(typer.main.get_command(app), [])) == {*COMMANDS, *TESTED_APART}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_runs_in_bf16(cli, paths, dtypes, command):
    rows = toy_rows(60, seed=1)
    write_lines("rows.jsonl", rows)
    Path("table.csv").write_text(
        "text,colour\n" + "".join(f"{row['state']},{row['state'].split()[4]}\n" for row in rows)
    )
    arguments = [paths.get(argument, argument) for argument in COMMANDS[command]]
    result = cli(*command.split(), *arguments, "--device", "cpu", "--json").json
    assert torch.bfloat16 in dtypes
    assert not result.get("failed") and all(map(math.isfinite, numbers(result)))


@pytest.mark.parametrize("command", ["decide", "serve"])
def test_answers_in_bf16_are_near_those_in_fp32(cli, paths, dtypes, command):
    exact = probabilities(zoo.load(paths["FIRST"], device="cpu", precision="fp32").decide(**REQUEST))
    assert torch.bfloat16 not in dtypes
    if command == "serve":
        (reply,) = served_replies(cli, [paths["FIRST"], paths["SECOND"], "--device", "cpu"], [REQUEST])
    else:
        cli(
            "decide",
            paths["FIRST"],
            write_lines("in.jsonl", [REQUEST]),
            "--out",
            "out.jsonl",
            "--device",
            "cpu",
        )
        (reply,) = read_lines("out.jsonl")
    assert torch.bfloat16 in dtypes and probabilities(reply) == pytest.approx(exact, abs=0.02)


def test_a_teacher_that_failed_its_check_runs_in_fp32(cli, paths, dtypes):
    teacher = shutil.copytree(paths["FIRST"], Path("shaky"))
    edit_manifest(teacher, lambda spec: spec["precisions"]["bf16"].update(largest_difference=0.047))
    cli(
        "teach", "./shaky", write_lines("rows.jsonl", toy_rows(3)), "--out", "taught.jsonl", "--device", "cpu"
    )
    assert torch.float32 in dtypes and torch.bfloat16 not in dtypes


def test_bench_runs_in_bf16(cli, paths):
    """Its work is done in other processes, out of the sight of `dtypes`."""
    parts = ("--parts", "inference,training", "--rounds", 1, "--rows-per-step", 4, "--no-peer")
    result = cli("bench", "--base", paths["CAUSAL"], *parts, "--device", "cpu", "--json").json
    assert result["dtype"] == "bf16" and not result["failures"]
    assert result["bases"]["llama"]["inference"]["workloads"] and result["bases"]["llama"]["training"]
