"""Timing several things in turn, so that a noisy machine slows them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

from zoo.data.rows import Row
from zoo.inference.decider import Decider
from zoo.scoring.endpoint import Refused
from zoo.scoring.remote import RemoteScorer
from zoo.scoring.scorer import REFUSALS, request_for

LATENCY_REQUESTS = 24
GPU_REHEARSALS = 3
"""A request's first calls capture and check a CUDA graph. Only later ones take the path that serves."""


def interleaved(
    jobs: Mapping[str, Callable[[Any], object]],
    inputs: Sequence[Any],
    warms_up: bool = True,
    rehearsals: Mapping[str, int] | None = None,
) -> dict[str, list[float]]:
    """Each job's seconds on each input, after one untimed call. Who goes first rotates.

    A job also gets its number of `rehearsals`, untimed, before each timed call.
    """
    names = list(jobs)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for job in jobs.values() if warms_up else ():
        job(inputs[0])
    for number, value in enumerate(inputs):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            for _ in range((rehearsals or {}).get(name, 0)):
                jobs[name](value)
            started = time.perf_counter()
            jobs[name](value)
            seconds[name].append(time.perf_counter() - started)
    return seconds


def ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    """The median of the rounds' ratios."""
    return median(theirs / ours for theirs, ours in zip(slow, fast, strict=True))


def latencies(deciders: Mapping[str, Decider | RemoteScorer], rows: Sequence[Row]) -> dict[str, float | None]:
    """Median milliseconds for one request, on the first rows that all the local models accept.

    Another system's time includes the network. Leave out the rows that it refuses: it is not asked twice.
    """
    accepted = []
    for row in rows:
        try:
            for decider in deciders.values():
                if isinstance(decider, Decider):
                    decider.prepare(request_for(row))
        except REFUSALS:
            continue
        accepted.append(row)
        if len(accepted) == LATENCY_REQUESTS:
            break
    if not accepted or not deciders:
        return dict.fromkeys(deciders)
    # A process builds its kernels once for each shape. Unrehearsed, the first model to meet a length would pay
    # for all of its architecture, and each would find the processor's caches filled by another.
    rehearsals = {
        name: GPU_REHEARSALS if decider.device.is_gpu else 1
        for name, decider in deciders.items()
        if isinstance(decider, Decider)
    }
    jobs = {name: partial(_ask, decider) for name, decider in deciders.items()}
    seconds = interleaved(jobs, accepted, rehearsals=rehearsals)
    return {name: 1000 * median(times) for name, times in seconds.items()}


def _ask(decider: Decider | RemoteScorer, row: Row) -> None:
    if isinstance(decider, Decider):
        decider.prompt_encoder.forget()
        decider.decide_many([request_for(row)])
    else:
        with suppress(Refused):
            decider.ask(row)
