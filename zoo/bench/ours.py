"""Our side's process: `python -m zoo.bench.ours ROLE JSON`. It answers each line with one."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import repeat, timeit
from typing import Any

Handler = Callable[[dict[str, Any]], Any]

KINDS_OF_WORK = {
    "attention": ("scaled_dot_product", "flash", "fmha", "sdpa", "flex_attention"),
    "matrix products": ("aten::mm", "aten::addmm", "linear_pointwise", "gemm", "nvjet"),
    "batched products": ("aten::bmm", "aten::baddbmm"),
    "recurrence": ("solve_triangular", "convolution", "chunk_", "_w_u_", "_wy_", "l2norm"),
}


def answering(package: str, device: str, precision: str, compact: dict[str, Any], runtime: str) -> Handler:
    from zoo.model.prompts import PromptEncoder
    from zoo.packages.loading import load
    from zoo.plugins.specs import PromptSpec

    model = load(package, device=device, precision=precision, runtime=runtime)
    other = object.__new__(type(model))  # around the same runtime; a copy would load another
    vars(other).update(vars(model))
    other.prompt_encoder = PromptEncoder(PromptSpec(**compact), model.prompt_encoder.tokens)

    def handle(message: dict[str, Any]) -> Any:
        replies = (other if message.get("compact") else model).decide_many(message["requests"])
        return [reply.model_dump() for reply in replies]

    return handle


def requesting(package: str, device: str, precision: str, runtime: str) -> Handler:
    """The seconds that each text takes, as one request."""
    from zoo.packages.loading import load

    model = load(package, device=device, precision=precision, runtime=runtime)
    return lambda message: [timeit(partial(model.decide, text), number=1) for text in message["texts"]]


def bare(folder: str, device: str, precision: str, runtime: str, causal: bool) -> Handler:
    """The seconds that as many tokens take through a bare torso."""
    from zoo.bench.bare import bare_torso

    of_length = bare_torso(Path(folder), runtime, precision, causal)
    return lambda message: repeat(of_length(message["tokens"]), number=1, repeat=len(message["texts"]))


def training(
    base: dict[str, Any],
    layers: int,
    settings: dict[str, Any],
    rows: str,
    device: str,
    precision: str,
    compiles: bool,
    memory: int | None = None,
) -> Handler:
    """With `memory`, it works as on a device of that many bytes, and makes room for a row that fills the window."""
    import torch

    from zoo.data.datasets import read_parts
    from zoo.hardware import choose_device, synchronize
    from zoo.registry import read_registry
    from zoo.registry.bases import Pinned
    from zoo.registry.recipes import Settings
    from zoo.training.decision_module import DecisionModule
    from zoo.training.sampler import schedule
    from zoo.training.trainer import Trainer

    chosen, read = choose_device(device, precision), read_parts({"train": [rows]}, read_registry())["train"]
    is_cuda = chosen.name.startswith("cuda")
    if memory and is_cuda:
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory / chosen.memory), chosen.name)
    chosen = replace(chosen, memory=min(memory or chosen.memory, chosen.memory))
    student = DecisionModule(Pinned(**base), layers, Settings(**settings), chosen)
    steps = schedule(read, student.settings, "bench", [1] * len(read))
    is_compiled, longest = compiles and student.compile(), student.spec.prompt.window if memory else 1
    trainer = Trainer(student, "bench", student.fit_to_memory(longest, steps[0]))

    def handle(message: dict[str, Any]) -> Any:
        before, number = trainer.record["tokens"], message["step"]
        trainer.upcoming = steps[(number + 1) % len(steps)]
        trainer.step(steps[number], number, len(steps))
        synchronize(chosen)
        return {
            "tokens": trainer.record["tokens"] - before,
            "compiled": is_compiled,
            "pass_tokens": trainer.budget,
            "checkpointing": student.is_checkpointing,
            "gpu_peak_mb": torch.cuda.max_memory_reserved(chosen.name) / 2**20 if is_cuda else None,
        }

    return handle


def profiled(work: Callable[[], Any]) -> dict[str, float]:
    """The share of the operators' time that each kind of work takes; on a GPU, of its kernels' time."""
    from torch.profiler import DeviceType, profile

    with profile() as profiler:
        work()
    events = profiler.key_averages()
    kernels = [
        (event.key, event.device_time_total) for event in events if event.device_type != DeviceType.CPU
    ]
    times: Counter[str] = Counter()
    for name, time in kernels or [(event.key, event.self_cpu_time_total) for event in events]:
        kinds = (kind for kind, marks in KINDS_OF_WORK.items() if any(mark in name for mark in marks))
        times[next(kinds, "the rest")] += time
    return {kind: time / times.total() for kind, time in times.most_common()}


def main(role: str, arguments: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    roles: dict[str, Callable[..., Handler]] = {
        role.__name__: role for role in (answering, requesting, bare, training)
    }
    handle = roles[role](**json.loads(arguments))
    for line in sys.stdin:
        message = json.loads(line)
        reply = profiled(partial(handle, message)) if message.get("profile") else handle(message)
        print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
