"""Milliseconds for a whole request in each runtime, beside the bare torso in ONNX Runtime and in OpenVINO."""

import random
import time
from contextlib import ExitStack
from statistics import geometric_mean, median
from typing import Any

from zoo.bench.bare import write_bare
from zoo.bench.subject import Subject
from zoo.data import starter
from zoo.hardware import has_bf16
from zoo.inference.runtimes import TORCH, by_preference
from zoo.model.precision import of_floats
from zoo.packages.writing import write_files
from zoo.plugins import CheckError, Device
from zoo.plugins.errors import first_line, require_extra
from zoo.plugins.hooks import Dtype
from zoo.progress import logger
from zoo.registry.recipes import Settings
from zoo.scoring.timing import ratio
from zoo.training.decision_module import DecisionModule

LENGTHS, LONGEST = (16, 48, 128, 512), 1500
BARE = (("onnx", "fp32"), ("onnx", "int8"), ("openvino", "fp32"), ("openvino", "bf16"))
SLACK, SLACK_SECONDS = 1.1, 0.0004
"""The goal for a request is the quickest bare torso's time in that precision, with this much more."""
TOKENS_A_TURN = 1500
SETTLING_SECONDS = 0.05
"""A runtime's threads spin for a while after its turn, and would slow the next."""


def time_runtimes(subject: Subject, rounds: int) -> dict[str, Any]:
    """The model reads a text alone and has one stored question, so a request's tokens are the torso's."""
    device, folder, files = subject.device, subject.folder / "separate", subject.base.files()
    if device.is_gpu:
        raise CheckError("the runtimes are compared on a CPU")
    require_extra("onnxscript", "Timing the runtimes", "onnx")
    rows = [row for row in starter.generate()["train"] if row.question.type == "choice"]
    settings = Settings.model_validate({"layout": "separate", "method": "head"})
    student = DecisionModule(subject.base, subject.layers, settings, of_floats(device), rows=rows[:60])
    spec = student.spec.prompt
    folder.mkdir()
    weights = student.weights().on_trial().with_spec(questions={"q": rows[0].question.dump()})
    write_files(folder, weights, {"scores": {}})
    logger.info(f"Exporting the bare torso of {subject.base.name}")
    try:
        write_bare(files.source, files.revision, subject.folder)
    except Exception as error:  # whatever transformers or the exporter objects to
        raise CheckError(f"its bare torso has no plain export: {first_line(error)}") from error

    dtypes: list[Dtype] = ["fp32", "bf16", "int8"] if has_bf16(device.name) else ["fp32", "int8"]
    devices = [Device("cpu", dtype, device.memory) for dtype in dtypes]
    ours = {(name, each.dtype): each for each in devices for name in by_preference(each)}
    bare = [side for side in BARE if side in ours]
    ours = {(TORCH, device.dtype): device, **ours}
    sides = {
        f"zoo, {name}, {dtype}": subject.ours("requesting", each, package=str(folder), runtime=name)
        for (name, dtype), each in ours.items()
    }
    for name, dtype in bare:
        arguments = {"folder": str(subject.folder), "runtime": name, "causal": spec.causal}
        sides[f"bare, {name}, {dtype}"] = subject.ours("bare", ours[name, dtype], **arguments)

    draw, words = random.Random(0), " ".join(row.state for row in rows).split()
    tokens, added = student.prompt_encoder.tokens, len(spec.start_ids or [0]) + len(spec.end_ids)
    words = [word for word in words if len(tokens.ids(f"{word} {word}")) == 2]
    longest, results = min(spec.window, LONGEST), {}
    with ExitStack() as stack:
        processes = {}
        for name, side in sides.items():  # one by one, since each may have to compile
            processes[name] = stack.enter_context(side)
            processes[name].ask({"texts": ["a"], "tokens": 3})
        for length in [*(length for length in LENGTHS if length < longest), longest]:
            logger.info(f"Timing {subject.base.name}: {length} tokens")
            seconds: dict[str, list[float]] = {name: [] for name in sides}
            for _ in range(rounds):
                count = 1 + max(1, TOKENS_A_TURN // length // 3)
                texts = [" ".join(draw.choices(words, k=length - added)) for _ in range(count)]
                for name in draw.sample(list(sides), len(sides)):
                    time.sleep(SETTLING_SECONDS)
                    seconds[name].append(median(processes[name].ask({"texts": texts, "tokens": length})[1:]))
            results[length] = _compared(seconds, f"zoo, {TORCH}, {device.dtype}")
    gains = {
        name: geometric_mean(found["gain"][name] for found in results.values())
        for name in results[longest]["gain"]
    }
    return {"lengths": results, "gain": gains}


def _compared(seconds: dict[str, list[float]], in_torch: str) -> dict[str, Any]:
    """`of_goal` is each precision's quickest request over its goal, and `gain` is torch's time over each side's."""

    def quickest(owner: str, dtype: str) -> list[float]:
        return min(
            (times for name, times in seconds.items() if name.startswith(owner) and name.endswith(dtype)),
            key=median,
        )

    dtypes = dict.fromkeys(name.rpartition(" ")[2] for name in seconds if name.startswith("bare"))
    return {
        "ms": {name: 1000 * median(times) for name, times in seconds.items()},
        "of_goal": {
            dtype: ratio(
                quickest("zoo", dtype), [SLACK * bare + SLACK_SECONDS for bare in quickest("bare", dtype)]
            )
            for dtype in dtypes
        },
        "gain": {name: ratio(seconds[in_torch], times) for name, times in seconds.items()},
    }
