"""What is known of this machine's CPU without torch."""

import os
from functools import cache

import psutil
from numpy._core._multiarray_umath import __cpu_features__


@cache
def cpu_features() -> list[str]:
    """Its instruction sets, by numpy's names."""
    return sorted(name for name, is_there in __cpu_features__.items() if is_there)


def has_bf16() -> bool:
    return "AVX512BF16" in cpu_features()


def thread_count() -> int:
    """As many threads as torch would take: `OMP_NUM_THREADS`, or one for each core that this process may use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
        return int(asked)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
