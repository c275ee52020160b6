"""The function behind `zoo bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from zoo.bench.run import bench
from zoo.data.arguments import ColumnName, ColumnNames, StrPath, column_keys, listed, public


class BaseTimings(TypedDict):
    """What was measured on one base. Each part that was timed has its own entry."""

    random: bool
    kernels: str | None
    """What its plugin says of missing kernels."""
    peer_absent: str | None
    """Why the peer was not timed."""
    inference: NotRequired[dict[str, Any]]
    training: NotRequired[dict[str, Any]]
    serving: NotRequired[dict[str, Any]]
    starting: NotRequired[dict[str, Any]]
    runtimes: NotRequired[dict[str, Any]]


class BenchResult(TypedDict):
    """The result of `run_bench`."""

    device: str
    dtype: str
    threads: int
    matmul_gflops: float
    rounds: int
    bases: dict[str, BaseTimings]
    failures: list[str]
    inference_speedup: dict[str, dict[str, float]]
    """The `geometric_mean` and the `worst` of the peer's time over that of each side."""


@public
def run_bench(
    *,
    base: StrPath | Sequence[StrPath] | None = None,
    parts: str | Sequence[str] = ("inference", "training"),
    random: bool = False,
    layers: int | None = None,
    data: StrPath = "starter",
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    rows_per_step: int | None = None,
    rounds: int = 3,
    peer: bool = True,
    peer_source: StrPath | None = None,
    profile: bool = False,
    device: str | None = None,
    precision: str = "auto",
    runtime: str = "auto",
) -> BenchResult:
    """Time inference, training, serving and start-up, beside the peer, `strands-decider`.

    Args:
        base: One base or several. By default, the last of the starter bake-off.
        parts: Which of `inference`, `training`, `serving`, `starting` and `runtimes` to time.
        random: Whether to give the large bases random weights, and download nothing for them.
        layers: A depth at which to time a cut as well.
        data: The name or path of the rows that training is timed on.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`.
        rows_per_step: By default 32, or 320 on a GPU.
        rounds: How often each workload is timed.
        peer: Whether to time the peer, if it is installed.
        peer_source: Its unpacked source distribution, which holds its trainer.
        profile: Whether to report where the time goes.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
        runtime: What answers. `auto` is the one that a busy model ends up in; only `torch` can be profiled.
    """
    result = bench(
        listed(base),
        parts=listed(parts),
        random=random,
        layers=layers,
        data=str(data),
        rows_per_step=rows_per_step,
        rounds=rounds,
        peer=peer,
        peer_source=Path(peer_source) if peer_source else None,
        profiles=profile,
        device=device,
        precision=precision,
        runtime=runtime,
        **column_keys(locals()),
    )
    return cast(BenchResult, result)
