"""An export in production: `python benchmarks/deployed.py EXPORT TABLE --lite VENV`.

It gives the lite environment's size and its time and memory to a first answer; and, for the texts in the table's
column `text`, the rate of a server with 16 clients beside that of `decide_many`. It runs on Linux.
"""

import argparse
import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path
from statistics import median

from against_setfit import read

import zoo
from zoo.bench.serving import post_all, server
from zoo.chunking import chunks
from zoo.scoring.timing import interleaved, ratio

STARTS, ROUNDS = 7, 4


def first_answer(command: list[str], request: str) -> tuple[float, float, float]:
    """The seconds to a new process's first line and to its end, and its peak megabytes when it had answered."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    started, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, text=True) as process:
        print(request, file=process.stdin, flush=True)
        assert process.stdout.readline()
        answered = time.perf_counter() - started
        peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return answered, time.perf_counter() - started, int(peak) * 1024 / 1e6


def time_lite(lite: Path, export: Path, text: str) -> None:
    print(f"Installed, with pip: {sum(path.lstat().st_size for path in lite.rglob('*')) / 1e6:.0f} MB")
    program = f"import sys, zoo; print(zoo.load({str(export)!r}).decide_many(input()), flush=True); sys.stdin.read()"
    commands = {
        "Python": [f"{lite}/bin/python", "-P", "-c", program],
        "zoo decide": [f"{lite}/bin/zoo", "decide", str(export)],
    }
    for name, command in commands.items():
        runs = [first_answer(command, json.dumps({"state": text})) for _ in range(STARTS)]
        answered, ended, peak = map(median, zip(*runs, strict=True))
        print(
            f"{name}: first answer in {answered:.2f} s and {peak:.0f} MB; the process ends at {ended:.2f} s"
        )


def time_serving(export: Path, texts: list[str], precision: str) -> None:
    model = zoo.load(export, precision=precision)
    first, *rounds = chunks(({"state": text} for text in texts), -(-len(texts) // (ROUNDS + 1)))
    with server("zoo", "-m", "zoo", "serve", export, "--precision", precision) as port:
        jobs = {"served": partial(post_all, port), "decide_many": model.decide_many}
        for job in jobs.values():
            job(first)
        seconds = interleaved(jobs, rounds, warms_up=False)
    rates = ", ".join(f"{name} {sum(map(len, rounds)) / sum(times):,.0f}" for name, times in seconds.items())
    share = ratio(seconds["decide_many"], seconds["served"])
    print(f"Requests a second in {model.runtime_name}, {precision}: {rates}; a share of {share:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--lite", type=Path, help="An environment that has decider-zoo-lite.")
    parser.add_argument("--precision", nargs="*", default=["fp32", "int8"], help="Those to serve in.")
    given = parser.parse_args()
    states = read(given.table)[0]
    if given.lite:
        time_lite(given.lite, given.export, states[0])
    for dtype in given.precision:
        time_serving(given.export, states, dtype)
