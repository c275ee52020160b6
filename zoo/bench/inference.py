"""Milliseconds a request, on four workloads."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from zoo.bench.processes import Process
from zoo.bench.subject import COMPACT, PEER, ZOO, Subject
from zoo.bench.workloads import workloads
from zoo.hardware import matmul_rate
from zoo.inference.runtimes import TORCH
from zoo.plugins.manager import part
from zoo.progress import logger
from zoo.scoring.timing import interleaved, ratio

INT8 = "zoo, int8"
SHORT_REPEATS = 5
"""One short request is the noisiest workload, and the cheapest."""
GPU_WARM_UPS = 8
"""A CUDA graph is captured on a length's second use, and checked on its third."""

Requests = list[dict[str, Any]]


def time_inference(subject: Subject, rounds: int, profiles: bool) -> dict[str, Any]:
    device, prompt_encoder = subject.device, subject.prompt_encoder
    timed, untimed = SHORT_REPEATS * rounds, 1 + (GPU_WARM_UPS if device.is_gpu else 0)
    drawn = [
        workloads(prompt_encoder.tokens, prompt_encoder.spec.window, seed) for seed in range(timed + untimed)
    ]
    spare, *warm_ups = drawn[timed:]
    sides = {INT8: subject.answering(dtype="int8")} if _can_add_int8(subject) else {}
    sides |= {ZOO: subject.answering()}
    sides |= {f"zoo, {subject.cut} layers": subject.answering("cut")} if subject.cut else {}
    sides |= {} if subject.peer_absent else {PEER: subject.answering(PEER)}
    with ExitStack() as stack:
        processes, memory = {}, {}
        for name, side in sides.items():  # one by one, since loading takes more memory than answering
            processes[name] = stack.enter_context(side)
            _ask(processes[name], spare["short"])
            memory[name] = processes[name].memory()
        jobs = {name: partial(_ask, process) for name, process in processes.items()}
        jobs[COMPACT] = partial(_ask, processes[ZOO], compact=True)
        results = {}
        runtimes = {
            name: subject.runtime(replace(device, dtype="int8") if name == INT8 else device)
            for name in (ZOO, INT8)
            if name in jobs
        }
        for workload in spare:
            logger.info(f"Timing {subject.base.name}: {workload}")
            for warm_up in warm_ups:
                for job in jobs.values():
                    job(warm_up[workload])
            inputs = [draw[workload] for draw in drawn[: timed if workload == "short" else rounds]]
            results[workload] = _compare(subject, jobs, inputs)
            for name in [name for name, runtime in runtimes.items() if profiles and runtime == TORCH]:
                found = _ask(processes[name], spare[workload], profile=True)
                results[workload].setdefault("profiles", {})[name] = found
        for name, process in processes.items():
            loaded, now = memory[name], process.memory()
            memory[name] = loaded and now and {"loaded_mb": loaded["now_mb"], "peak_mb": now["peak_mb"]}
    return {"workloads": results, "memory": memory, "runtimes": runtimes}


def _can_add_int8(subject: Subject) -> bool:
    return (
        not subject.device.is_gpu and subject.device.dtype != "int8" and part("runtime", "torch").has_int8()
    )


def _ask(process: Process, requests: Requests, **flags: bool) -> Any:
    return process.ask({"requests": requests, **flags})


def _compare(subject: Subject, jobs: dict[str, Any], inputs: list[Requests]) -> dict[str, Any]:
    replies: dict[str, list[Any]] = {name: [] for name in jobs}

    def keeping(name: str) -> Callable[[Requests], None]:
        return lambda requests: replies[name].extend(jobs[name](requests))

    seconds = interleaved({name: keeping(name) for name in jobs}, inputs, warms_up=False)
    tokens = sum(reply["usage"]["input_tokens"] for reply in replies[ZOO])
    flops = subject.answering_flops(tokens, inputs)
    same_work = [name for name in (ZOO, INT8) if name in jobs]
    result: dict[str, Any] = {
        "tokens": round(tokens / len(inputs)),
        "ms": {name: 1000 * median(times) for name, times in seconds.items()},
        "share_of_matmul": {
            name: flops / sum(seconds[name]) / matmul_rate(subject.device) for name in same_work
        },
        "gain": {name: ratio(seconds[ZOO], seconds[name]) for name in jobs if name not in (ZOO, PEER)},
    }
    if PEER in jobs:
        result["speedup"] = {name: ratio(seconds[PEER], seconds[name]) for name in same_work}
        result["largest_difference"] = {name: _difference(replies[name], replies[PEER]) for name in same_work}
    return result


def _difference(ours: list[Any], theirs: list[Any]) -> float:
    def numbers(replies: list[Any]) -> list[float]:
        answers = [answer for reply in replies for answer in reply["answers"].values()]
        return [
            p
            for answer in answers
            for p in ([answer["noul"]] if "noul" in answer else answer["probabilities"].values())
        ]

    return max(abs(a - b) for a, b in zip(numbers(ours), numbers(theirs), strict=True))
