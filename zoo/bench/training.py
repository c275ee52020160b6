"""Training rows a second. The sides take turns, one optimiser step each."""

import json
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from zoo.bench import peer
from zoo.bench.processes import Process, python
from zoo.bench.subject import COMPACT, PEER, PEERS_LAYOUT, ZOO, Subject
from zoo.data.rows import Row
from zoo.data.splits import sample
from zoo.hardware import DTYPES, matmul_rate
from zoo.model.precision import of_floats
from zoo.plugins import CheckError, InputError
from zoo.plugins.layout import OrderedQuestion
from zoo.progress import logger
from zoo.registry.recipes import Settings
from zoo.scoring.timing import interleaved

PEAK_BF16_TFLOPS = {
    **{"H100 PCIe": 756, "H100 NVL": 835, "H100": 989},
    **{"H200 NVL": 835, "H200": 989, "GH200": 989, "A100": 312},
}
"""Dense, from NVIDIA's data sheets. The first name that matches as whole words counts."""
WARM_UPS = {"cpu": 1, "gpu": 4}
"""A GPU's first passes each have a size of their own, for which kernels compile and tune themselves."""
PEERS_PASS_ROWS = {"cpu": 4, "gpu": 32}
PEERS_MOST_OPTIONS = 24


def time_training(
    subject: Subject,
    rows: list[Row],
    rows_per_step: int,
    rounds: int,
    peer_source: Path | None,
    profiles: bool,
) -> dict[str, Any]:
    """A long run is what counts, so start-up is not timed, and our side compiles on a GPU."""
    device, steps = of_floats(subject.device), _warm_ups(subject) + rounds
    rows = _timed_rows(rows, rows_per_step * steps)
    ours = partial(_ours, subject, rows, rows_per_step=rows_per_step, max_steps=steps)
    sides = {ZOO: ours(subject.layers, **PEERS_LAYOUT)}
    if peer_source and not subject.peer_absent:
        sides[PEER] = _peer(subject, rows, rows_per_step, peer_source)
    if subject.cut:
        sides |= {
            COMPACT: ours(subject.layers),
            f"zoo, {subject.cut} layers": ours(subject.cut, **PEERS_LAYOUT),
        }
    results = _timed(subject, sides, rounds, profiles)

    # The peer sorts rows by length, so each side's steps hold other rows: compare by tokens.
    length = mean(
        len(subject.prompt_encoder.prompts(row.state, [OrderedQuestion(row.question)])[0]) for row in rows
    )
    flops_a_row = 2 * subject.forward_flops(length, mean(len(row.question.names) + 1 for row in rows))
    for name, result in results.items():
        by_tokens = result["tokens_a_second"] / length
        result["rows_a_second"] = rounds * rows_per_step / result["seconds"] if name == COMPACT else by_tokens
    flops = flops_a_row * results[ZOO]["rows_a_second"]
    peak = peak_flops(torch.cuda.get_device_name(device.name)) if device.name.startswith("cuda") else None
    return {
        "sides": results,
        "tokens_a_row": length,
        "compiled": results[ZOO]["compiled"],
        "share_of_matmul": flops / matmul_rate(device),
        "mfu": flops / peak if peak and device.is_half else None,
        "speedup": results[ZOO]["rows_a_second"] / results[PEER]["rows_a_second"]
        if PEER in results
        else None,
    }


def time_peer_alone(
    subject: Subject, rows: list[Row], rows_per_step: int, rounds: int, source: Path
) -> dict[str, Any]:
    """The peer's side of `time_training`, with the device to itself: a GPU may not hold both."""
    if subject.peer_absent:
        raise CheckError(subject.peer_absent)
    rows = _timed_rows(rows, rows_per_step * (_warm_ups(subject) + rounds))
    return _timed(subject, {PEER: _peer(subject, rows, rows_per_step, source)}, rounds, False)[PEER]


def train_within(subject: Subject, rows: list[Row], settings: Settings, memory: int) -> dict[str, Any]:
    """Take a few steps with a recipe's settings in `memory` bytes. One row nearly fills the recipe's window."""
    steps, tokens = _warm_ups(subject) + 1, subject.prompt_encoder.tokens
    first, *others = _timed_rows(rows, settings.rows_per_step * steps)
    window = min(settings.window or math.inf, subject.prompt_encoder.spec.window)
    asked = len(subject.prompt_encoder.prompts("", [OrderedQuestion(first.question)])[0])
    long = f"{first.state} " * int(0.95 * (window - asked) / len(tokens.ids(f"{first.state} ")))
    chosen = settings.model_dump(exclude_unset=True, exclude={"data", "epochs"}) | {"max_steps": steps}
    side = _ours(subject, [replace(first, state=long), *others], subject.layers, memory, **chosen)
    return _timed(subject, {ZOO: side}, 1, False)[ZOO]


def peak_flops(card: str) -> float | None:
    """A card's peak in 16 bits, by its name. A MIG slice has an unknown share of it."""
    known = (peak for name, peak in PEAK_BF16_TFLOPS.items() if re.search(rf"\b{name}\b", card))
    return None if "MIG" in card else next((peak * 1e12 for peak in known), None)


def _warm_ups(subject: Subject) -> int:
    return WARM_UPS["gpu" if subject.device.is_gpu else "cpu"]


def _timed_rows(rows: list[Row], count: int) -> list[Row]:
    rows = sample(
        [row for row in rows if not row.images and len(row.question.names) <= PEERS_MOST_OPTIONS], count
    )
    if not rows:
        raise InputError("training is timed on text rows, and there are none")
    # A repeat gets a state of its own, or we would share it and count it twice.
    return rows + [
        replace(rows[n % len(rows)], state=f"{n} {rows[n % len(rows)].state}")
        for n in range(len(rows), count)
    ]


def _timed(
    subject: Subject, sides: dict[str, AbstractContextManager[Process]], rounds: int, profiles: bool
) -> dict[str, dict[str, Any]]:
    """Each side's speed after its warm-up, and what it said of itself at its last step."""
    logger.info(f"Timing {subject.base.name}: training")
    replies: dict[str, list[Any]] = {name: [] for name in sides}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(side) for name, side in sides.items()}

        def stepping(name: str) -> Callable[[int], None]:
            return lambda _: replies[name].append(processes[name].ask({"step": len(replies[name])}))

        jobs = {name: stepping(name) for name in sides}
        interleaved(jobs, range(_warm_ups(subject)), warms_up=False)
        seconds = interleaved(jobs, range(rounds), warms_up=False)
        results = {}
        for name, process in processes.items():
            tokens, spent = sum(reply["tokens"] for reply in replies[name][-rounds:]), sum(seconds[name])
            speed = {"tokens": tokens, "seconds": spent, "tokens_a_second": tokens / spent}
            results[name] = {**replies[name][-1], **speed, "memory": process.memory()}
        if profiles:
            results[ZOO]["profile"] = processes[ZOO].ask({"step": 1, "profile": True})
    return results


def _ours(
    subject: Subject, rows: list[Row], layers: int, memory: int | None = None, **settings: Any
) -> AbstractContextManager[Process]:
    device, path = of_floats(subject.device), subject.folder / "rows.jsonl"
    path.write_text("".join(json.dumps({**row.dump(), "id": str(n)}) + "\n" for n, row in enumerate(rows)))
    arguments = {"base": subject.base.model_dump(), "layers": layers, "settings": settings, "memory": memory}
    return subject.ours(
        "training", device, rows=str(path), compiles=device.name.startswith("cuda"), **arguments
    )


def _peer(
    subject: Subject, rows: list[Row], rows_per_step: int, source: Path
) -> AbstractContextManager[Process]:
    """At its best settings: our dtype, no checkpointing or dropout, and small passes of similar lengths."""
    if not (source / "training" / "train.py").is_file():
        raise InputError(
            f"{source} has no training/train.py; unpack the source distribution of strands-decider"
        )
    peer.write_examples(rows, path := subject.folder / "examples.jsonl")
    rows_a_pass = math.gcd(rows_per_step, PEERS_PASS_ROWS["gpu" if subject.device.is_gpu else "cpu"])
    config = {
        "base_model": subject.base.source,
        "train_files": [str(path)],
        "val_files": [str(path)],
        "output_dir": str(subject.folder / "trained"),
        "head_type": "pointer",
        "lora_targets": subject.targets,
        "micro_batch_size": rows_a_pass,
        "grad_accum": rows_per_step // rows_a_pass,
        "gradient_checkpointing": False,
        "group_by_length": True,
        "eval_every": 0,
    }
    dtype = str(DTYPES[of_floats(subject.device).dtype]).removeprefix("torch.")
    return python("the peer's trainer", "-c", peer.TRAINING, source, dtype, json.dumps(config))
