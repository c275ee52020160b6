"""A change redoes all that depends on it, and nothing else."""

# ruff: noqa: F811

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

import zoo
from tests import tiny
from tests.registry.installing import install  # noqa: F401
from tests.support import read_lines, toy_rows, write_lines
from tests.vision.helpers import TOWER, encoded, noise, photos  # noqa: F401
from zoo.data.rows import read_rows
from zoo.data.splits import Splits
from zoo.hardware import choose_device
from zoo.registry import read_registry
from zoo.store import NUMERICS, Artifact
from zoo.training.config import RunConfig
from zoo.training.job import RECORD
from zoo.training.run import Run


@pytest.fixture
def redone(monkeypatch):
    """`redone(base, data)` trains, and gives how many steps of each kind had to be built."""
    built, run = Counter(), Artifact.run

    def counting(step, *arguments, **options):
        built[step.kind] += not step.is_done
        return run(step, *arguments, **options)

    monkeypatch.setattr(Artifact, "run", counting)

    def train(base, data, **options):
        built.clear()
        zoo.train(base, data, "m", layers=1, set={"max_steps": 1, "head_dim": 16}, replace=True, **options)
        return dict(+built)

    return train


def test_a_local_base_counts_by_its_contents(redone, checkpoint):
    data = write_lines("toy.jsonl", toy_rows(30))
    bases = [shutil.copytree(checkpoint("llama"), Path(name).absolute()) for name in ("one", "other")]
    whole, _ = (redone(base, data) for base in bases)
    (bases[0] / "README.md").write_text("notes")
    (bases[0] / "config.json").write_bytes((bases[0] / "config.json").read_bytes())
    assert redone(bases[0], data) == {} != whole
    for name, change in {
        "model.safetensors": lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:],
        "config.json": lambda data: data.replace(b"2048", b"1024"),
        "tokenizer_config.json": lambda data: data.replace(b"assistant", b"assistent"),
    }.items():
        path, stat = bases[0] / name, (bases[0] / name).stat()
        path.write_bytes(change(path.read_bytes()))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` and `rsync` leave it
        assert (redone(bases[0], data), redone(bases[1], data)) == (whole, {})


def test_a_plugins_source_counts_for_its_own_bases(redone, checkpoint, install):
    data, entry = write_lines("toy.jsonl", toy_rows(30)), f'source = "{checkpoint("llama")}"\nplugin = '
    for name in ("changing", "steady"):
        install(name, "")
    Path("registry.toml").write_text(f'[bases.a]\n{entry}"changing"\n[bases.b]\n{entry}"steady"\n')
    whole, _ = (redone(base, data) for base in "ab")
    Path("site/changing.py").write_text("SCALE = 2\n")
    assert (redone("a", data), redone("b", data)) == (whole, {})
    Path("site/changing.py").write_text("")
    assert redone("a", data) == {} != whole


def test_an_image_counts_by_its_bytes_and_for_its_own_split(redone, checkpoint, photos, encoded):
    rows, base = read_lines(photos), checkpoint("llama")
    for split, part in {"train": rows[:12], "calibration": rows[12:18], "test": rows[18:24]}.items():
        write_lines(f"{split}.jsonl", part)

    def again():
        encoded.clear()
        return redone(base, "./", vision="glance"), len(encoded)

    whole, images = again()
    Path("0.png").rename("renamed.png")
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace('"0.png"', '"renamed.png"'))
    noise(99).save("80.png")
    assert (again(), images) == (({}, 0), 12)
    noise(100).save("10.png")
    found, images = again()
    assert ("train" in found, found["logits"], images) == (False, 1, 1)
    noise(101).save("1.png")
    assert again() == (whole, 1)
    tiny.write_checkpoint(Path("tower"), "tower", TOWER, seed=1)
    assert again() == (whole, 12)


PINNED = {"max_steps": 3, "rows_per_step": 5, "lr": 0.002, "head_lr": 0.002, "warmup": 0.3, "layers": 2}
"""Each case sets what it depends on, so that tuning a default changes no number. A default is in a step's key."""
SEPARATE = {"layout": "separate", "head": "prototype"}
NUMBERED_RUNS = {
    "compact, causal": ("llama", {"reverse_levels": 0.5}),
    "compact, encoder": ("bert", {"brier_weight": 0.5, "ordinal_smoothing": 0.1}),
    "compact, recurrent": ("qwen", {"layers": 4}),
    "strands, anchored": ("llama", {"layout": "strands", "readout": "last", "anchor_weight": 0.3}),
    "ptr14": ("t5", {"layout": "ptr14", "head": "bilinear"}),
    "separate, in windows": ("bert", SEPARATE | {"method": "head", "window": 8, "lr": None}),
    "separate, tuned": ("llama", SEPARATE | {"method": "full"}),
}
NUMBERS = {
    2: {
        "compact, causal": [1.0055, 1.0961, 1.0869, -1.0581, 0.0951, 0.963],
        "compact, encoder": [1.3704, 1.1745, 1.2359, -0.4521, 0.2144, 0.2377],
        "compact, recurrent": [1.173, 1.4836, 1.7098, -1.7535, 2.0206, -0.2671],
        "strands, anchored": [1.2053, 0.9412, 0.8791, -0.7295, -0.2024, 0.9319],
        "ptr14": [1.0069, 0.862, 1.1879, 0.0817, -0.1472, 0.0656],
        "separate, in windows": [0.5012, 0.4435, 0.4875, -0.6104, -0.8142, 1.4247],
        "separate, tuned": [0.5331, 0.918, 0.8201, -1.0043, 0.0435, 0.9608],
    },
}
"""For each value of `NUMERICS`: each run's three losses, then its centred logits on one row. Never edit an entry."""
NUMBERS[3] = NUMBERS[2]  # it changed how bf16 rounds, and these runs are in fp32


@pytest.mark.parametrize("case", NUMBERED_RUNS)
def test_a_change_to_the_core_s_results_needs_a_new_numerics(checkpoint, case):
    family, settings = NUMBERED_RUNS[case]
    config = RunConfig.plan(str(checkpoint(family)), "quick", PINNED | settings, read_registry())
    rows = toy_rows(18)
    rows = read_rows(
        write_lines("toy.jsonl", [row | {"state": rows[n // 2]["state"]} for n, row in enumerate(rows)])
    )
    run = Run(config, Splits(train=rows), 0, choose_device("cpu", "fp32"), case)
    run.train()
    losses = json.loads((run.stage_jobs[0][0].step.folder / RECORD).read_bytes())["losses"]
    (logits,) = run.trained().logits(rows[1:2], "row")
    found = [round(float(number), 4) for number in (*losses, *(logits - logits.mean()))]
    # Processors round differently, by far less than this.
    assert found == pytest.approx(NUMBERS.get(NUMERICS, {}).get(case), abs=2e-3), (
        "Stored steps would be reused although the code now gives other results. "
        f"Raise NUMERICS in zoo/store, and add its entry to NUMBERS, with {case!r}: {found},"
    )
