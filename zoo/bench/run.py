"""`zoo bench`: speed beside `strands-decider`, on the same weights, depth and prompts."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from zoo.bakeoff.plan import STARTER
from zoo.bench.inference import time_inference
from zoo.bench.runtimes import time_runtimes
from zoo.bench.serving import time_serving
from zoo.bench.stand_in import write_stand_in
from zoo.bench.starting import time_starting
from zoo.bench.subject import Subject
from zoo.bench.training import time_training
from zoo.data.datasets import columns_given, read_parts
from zoo.hardware import choose_device, free_memory, matmul_rate
from zoo.plugins import CheckError, InputError
from zoo.plugins.errors import unknown
from zoo.progress import logger
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase, pin
from zoo.training.config import shape_of

PARTS = ("inference", "training", "serving", "starting", "runtimes")
ROWS_PER_STEP = {"cpu": 32, "gpu": 320}


def bench(
    bases: Sequence[str] = (),
    *,
    parts: Sequence[str] = PARTS[:2],
    random: bool = False,
    layers: int | None = None,
    data: str = STARTER,
    rows_per_step: int | None = None,
    rounds: int = 3,
    peer: bool = True,
    peer_source: Path | None = None,
    profiles: bool = False,
    device: str | None = None,
    precision: str = "auto",
    runtime: str = "auto",
    **columns: Any,
) -> dict[str, Any]:
    """With `random`, a base that has a `stand_in` is built from it, with no network."""
    registry, chosen = read_registry(), choose_device(device, precision)
    for part in set(parts) - set(PARTS):
        raise unknown("part", part, PARTS)
    default = str([*registry.bakeoffs[STARTER].arms.values()][-1].base)
    named = [NamedBase.find(base, registry) for base in bases or [default]]
    for base in named:
        if layers and layers >= shape_of(base).layers:
            raise InputError(f"{base.name} has {shape_of(base).layers} layers, so keeping {layers} cuts none")
    rows = read_parts({"train": [data]}, registry, columns_given(**columns))["train"]
    rows_per_step = rows_per_step or ROWS_PER_STEP["gpu" if chosen.is_gpu else "cpu"]
    rate, results, failures = matmul_rate(chosen), {}, []
    for base in named:
        with tempfile.TemporaryDirectory() as scratch:
            folder, is_random = Path(scratch), bool(random and base.entry.stand_in)
            logger.info(f"Preparing {base.name}" + " with random weights" * is_random)
            if is_random:
                texts = [f"{row.state} {row.question.dump()}" for row in rows]
                write_stand_in(base.entry.stand_in, folder / "base", texts, chosen.name)
            files = (
                pin(base.name, str(folder / "base"), None, base.plugin, base.options)
                if is_random
                else base.pinned
            )
            subject = Subject(files, shape_of(base).layers, layers, chosen, folder, peer, runtime)
            free_memory()
            timers = {
                "inference": partial(time_inference, subject, rounds, profiles),
                "training": partial(
                    time_training, subject, rows, rows_per_step, rounds, peer_source, profiles
                ),
                "serving": partial(time_serving, subject, rounds),
                "starting": partial(time_starting, subject, rounds),
                "runtimes": partial(time_runtimes, subject, rounds),
            }
            facts: dict[str, Any] = {
                "random": is_random,
                "kernels": subject.notice,
                "peer_absent": subject.peer_absent,
            }
            results[base.name] = facts
            for part in (part for part in PARTS if part in parts):
                try:
                    facts[part] = timers[part]()
                except CheckError as error:  # as when two sides do not fit in memory; the rest still counts
                    failures.append(f"{base.name}, {part}: {error}")
    return {
        "device": torch.cuda.get_device_name(chosen.name) if chosen.name.startswith("cuda") else chosen.name,
        "dtype": chosen.dtype,
        "threads": torch.get_num_threads(),
        "matmul_gflops": rate / 1e9,
        "rounds": rounds,
        "bases": results,
        "failures": failures,
        "inference_speedup": _overall(results),
    }


def _overall(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    ratios: dict[str, list[float]] = {}
    for measured in results.values():
        for workload in measured.get("inference", {}).get("workloads", {}).values():
            for side, value in workload.get("speedup", {}).items():
                ratios.setdefault(side, []).append(value)
    return {
        side: {"geometric_mean": geometric_mean(values), "worst": min(values)}
        for side, values in ratios.items()
    }
