"""Timing several things in turn, so that a noisy machine slows them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

from zoo.data.rows import Row
from zoo.model.decider import Decider
from zoo.plugins import WindowError
from zoo.scoring.scorer import request_for

LATENCY_REQUESTS = 24


def interleaved(jobs: Mapping[str, Callable[[Any], object]], inputs: Sequence[Any]) -> dict[str, list[float]]:
    """Each job's seconds on each input, after one untimed call. Who goes first rotates."""
    names = list(jobs)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for job in jobs.values():
        job(inputs[0])
    for number, value in enumerate(inputs):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            started = time.perf_counter()
            jobs[name](value)
            seconds[name].append(time.perf_counter() - started)
    return seconds


def latencies(deciders: Mapping[str, Decider], rows: Sequence[Row]) -> dict[str, float | None]:
    """Median milliseconds for one request, on the first rows that all the models accept."""
    requests = []
    for request in map(request_for, rows):
        try:
            for decider in deciders.values():
                decider.prepare(request)
        except WindowError:
            continue
        requests.append(request)
        if len(requests) == LATENCY_REQUESTS:
            break
    if not requests:
        return dict.fromkeys(deciders)
    seconds = interleaved({name: d.decide_many for name, d in deciders.items()}, [[r] for r in requests])
    return {name: 1000 * median(times) for name, times in seconds.items()}
