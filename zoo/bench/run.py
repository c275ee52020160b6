"""`zoo bench`: inference and training speed on one base, with a random adapter and head."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

from zoo.bakeoff.plan import STARTER
from zoo.bench import peer
from zoo.bench.timing import interleaved
from zoo.bench.workloads import workloads
from zoo.data import starter
from zoo.hardware import choose_device, matmul_rate
from zoo.model.decider import Decider
from zoo.model.weights import Weights
from zoo.packages.foreign import writer
from zoo.packages.portable import to_portable
from zoo.plugins import Device, InputError
from zoo.progress import say
from zoo.registry import read_registry
from zoo.registry.recipes import Settings
from zoo.training.course import Course
from zoo.training.loop import Loop, seed_torch
from zoo.training.schedule import schedule
from zoo.training.student import Student

SAME, COMPACT, PEER = "zoo", "zoo, compact", "peer"
LAYOUTS: dict[str, dict[str, Any]] = {
    SAME: {"layout": "strands", "readout": "last", "head_start": "random"},
    COMPACT: {},
}


def bench(
    base: str | None = None,
    *,
    layers: int | None = None,
    rounds: int = 3,
    device: str | None = None,
    precision: str = "auto",
) -> dict[str, Any]:
    """`zoo` and `peer` get the same weights and prompts; `zoo, compact` shows what the default layout adds."""
    registry, chosen = read_registry(), choose_device(device, precision)
    base = base or [*registry.bakeoffs[STARTER].arms.values()][-1].base
    course = Course.plan(str(base), "quick", {}, registry, layers)
    linear = course.shape.linear_parameters * course.layers / course.shape.layers
    rate, weights, training = matmul_rate(chosen), {}, {}
    for name, keys in LAYOUTS.items():
        say(f"Timing training: {name}")
        weights[name], training[name] = _train(course, Settings(**keys), chosen, rounds)
        training[name]["share_of_matmul"] = 4 * linear * training[name]["tokens_a_second"] / rate

    deciders = {name: Decider(own, chosen) for name, own in weights.items()}
    jobs: dict[str, Callable[[Any], Any]] = {name: decider.decide_many for name, decider in deciders.items()}
    prompter = deciders[SAME].prompter
    by_round = [workloads(prompter.tokens, prompter.spec.window, seed) for seed in range(rounds)]
    with ExitStack() as stack:
        absent = _start_peer(stack, jobs, weights[SAME], chosen)
        inference = {}
        for workload in by_round[0]:
            say(f"Timing inference: {workload}")
            inference[workload] = _compare(jobs, [own[workload] for own in by_round], 2 * linear / rate)
    speedups = [own["speedup"] for own in inference.values() if own["speedup"]]
    return {
        "base": course.base.name,
        "layers": course.layers,
        "device": chosen.name,
        "dtype": chosen.dtype,
        "threads": torch.get_num_threads(),
        "matmul_gflops": rate / 1e9,
        "rounds": rounds,
        "inference": inference,
        "training": training,
        "peer_absent": absent,
        "speedup": geometric_mean(speedups) if speedups else None,
    }


def _train(
    course: Course, settings: Settings, device: Device, rounds: int
) -> tuple[Weights, dict[str, float]]:
    """A few steps, after one that is not timed. They also leave an adapter that is not zero."""
    rows = starter.generate()["train"]
    steps = schedule(rows, settings.model_copy(update={"max_steps": rounds + 1}), "bench", [1] * len(rows))
    with torch.random.fork_rng(devices=[]):
        seed_torch("bench")
        student = Student(course.base.pinned, course.layers, settings, device)
        loop = Loop(student, "bench", student.fit_to_memory(1))
        loop.step(steps[0], 0, len(steps))
        started, tokens = time.perf_counter(), loop.record["tokens"]
        for number, step in enumerate(steps[1:], 1):
            loop.step(step, number, len(steps))
        seconds, tokens = time.perf_counter() - started, loop.record["tokens"] - tokens
    speed = {"rows_a_second": rounds * settings.rows_per_step / seconds, "tokens_a_second": tokens / seconds}
    return student.weights(), speed


def _start_peer(stack: ExitStack, jobs: dict[str, Any], weights: Weights, device: Device) -> str | None:
    """Add the peer to the jobs, or say why it cannot be."""
    if not peer.is_installed():
        return "strands-decider is not installed"
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
    folder.mkdir()
    try:
        writer("strands").ask("write_package", model=to_portable(weights), folder=folder)
    except InputError as error:
        return str(error)
    jobs[PEER] = stack.enter_context(peer.peer(folder, device.name))
    return None


def _compare(jobs: dict[str, Any], inputs: list[Any], seconds_a_token: float) -> dict[str, Any]:
    replies: dict[str, Any] = {}

    def keeping(name: str) -> Callable[[Any], None]:
        return lambda requests: replies.update({name: jobs[name](requests)})

    seconds = interleaved({name: keeping(name) for name in jobs}, inputs)
    tokens = sum(reply.usage.input_tokens for reply in replies[SAME])
    result: dict[str, Any] = {
        "tokens": tokens,
        "ms": {name: 1000 * median(own) for name, own in seconds.items()},
        "share_of_matmul": tokens * seconds_a_token / seconds[SAME][-1],
        "speedup": None,
    }
    if PEER in jobs:
        result["speedup"] = median(
            theirs / ours for theirs, ours in zip(seconds[PEER], seconds[SAME], strict=True)
        )
        ours, theirs = _numbers([reply.model_dump() for reply in replies[SAME]]), _numbers(replies[PEER])
        result["largest_difference"] = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return result


def _numbers(replies: list[dict[str, Any]]) -> list[float]:
    answers = [answer for reply in replies for answer in reply["answers"].values()]
    return [
        p
        for answer in answers
        for p in ([answer["noul"]] if "noul" in answer else answer["probabilities"].values())
    ]
