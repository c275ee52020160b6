"""Rows a second on a table, beside SetFit's `predict` on the same base: `python benchmarks/table_rate.py FOLDER`.

The folder has a train.csv and a more.csv, with the columns `text` and `label`. Our time is from file to file; SetFit
is given the texts in memory. Both models are loaded beforehand. It needs `pip install setfit`.
"""

import argparse
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from against_setfit import BASE, read

import zoo

WAYS = [("torch", "auto"), ("onnx", "fp32"), ("openvino", "auto"), ("onnx", "int8"), ("openvino", "int8")]
ROUNDS = 3


def setfit_job(folder: Path) -> Callable[[], Any]:
    """Only its head is fitted, since tuning the base would not change its speed."""
    from setfit import SetFitModel

    model = SetFitModel.from_pretrained(BASE)
    model.fit(*read(folder / "train.csv"), num_epochs=1)
    return partial(model.predict, read(folder / "more.csv")[0])


def score(model: Any, table: Path, out: Path) -> None:
    model.prompt_encoder.forget()
    model.decide_table(table, out=out)


def main(folder: Path, name: str | None, clock: Callable[[], float], scratch: Path) -> None:
    logging.getLogger("zoo").setLevel(logging.WARNING)
    if not name:
        name = "table-rate"
        zoo.train("minilm-l6", folder / "train.csv", name, text="text", label="label", replace=True)
    jobs = {"SetFit": setfit_job(folder)}
    for runtime, precision in WAYS:
        with suppress(zoo.ZooError):  # it is not installed, or fails the model's check
            model = zoo.load(name, runtime=runtime, precision=precision)
            jobs[f"{runtime}, {model.device.dtype}"] = partial(
                score, model, folder / "more.csv", scratch / "o.csv"
            )
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for side, job in jobs.items():
            started = clock()
            job()
            seconds[side].append(clock() - started)
    rows = len(read(folder / "more.csv")[0])
    for side, times in seconds.items():
        gain = median(theirs / ours for theirs, ours in zip(seconds["SetFit"], times, strict=True))
        print(f"{side}: {rows / median(times):,.0f} rows a second, {gain:.2f} times SetFit's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="A model of this table on minilm-l6. By default, one is trained.")
    parser.add_argument(
        "--cpu-time", action="store_true", help="Count CPU time, for one thread on a busy machine."
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(
            given.folder,
            given.model,
            time.process_time if given.cpu_time else time.perf_counter,
            Path(scratch),
        )
