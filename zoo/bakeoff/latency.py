"""Timing the arms in turn, with no more of them in memory than fit."""

from collections.abc import Mapping, Sequence
from statistics import median

from zoo.bakeoff.trials import Trial
from zoo.data.rows import Row
from zoo.hardware import free_memory
from zoo.plugins import Device
from zoo.plugins.layout import by_budget
from zoo.scoring.timing import LATENCY_REQUESTS, latencies

MEMORY_SHARE = 0.5
TOWER_PARAMETERS = 500_000_000
"""An allowance: the largest built-in tower has about 430 million."""
ROUNDS = 3


def weight_bytes(trial: Trial, device: Device) -> int:
    parameters = trial.parameters + (TOWER_PARAMETERS if trial.spec and trial.spec.vision else 0)
    return parameters * (2 if device.is_half else 4)


def arm_latencies(
    trials: Mapping[str, Trial], rows: Sequence[Row], device: Device
) -> dict[str, float | None]:
    """Each arm's median milliseconds, loaded as `zoo.load` would load it, on rows that every arm answered.

    An arm that answered none has no latency. If the arms do not fit together, groups that do take turns, over
    several rounds.
    """
    answered = {
        arm: [answer.probs is not None for answer in trial.predictions["selection"]]
        for arm, trial in trials.items()
    }
    timed = [arm for arm in trials if any(answered[arm])]
    rows = [row for index, row in enumerate(rows) if all(answered[arm][index] for arm in timed)]
    sizes = ((arm, weight_bytes(trials[arm], device)) for arm in timed)
    groups = list(by_budget(sizes, int(MEMORY_SHARE * device.memory)))
    for arm in timed:  # this may check a precision, which needs the memory
        trials[arm].scorer.release()
    if len(groups) <= 1:
        return dict.fromkeys(trials) | latencies({arm: trials[arm].answerer for arm in timed}, rows)
    times: dict[str, list[float]] = {arm: [] for arm in trials}
    for number in range(min(ROUNDS, len(rows))):
        first = number * len(groups) // ROUNDS
        for group in groups[first:] + groups[:first]:
            some = rows[number:LATENCY_REQUESTS:ROUNDS]
            for arm, time in latencies({arm: trials[arm].answerer for arm in group}, some).items():
                times[arm] += [time] if time else []
                trials[arm].scorer.release()
            free_memory()
    return {arm: median(found) if found else None for arm, found in times.items()}
