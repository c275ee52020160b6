"""All that there is to measure on a GPU, in under eight minutes and with no network: `python benchmarks/gpu.py`.

It runs the GPU tests, and gives training speed, peak memory, latency and profiles for three 2B bases, which have
their real layers and random weights. Each part has a time limit, and one that fails costs only its own figures.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from zoo.bench.inference import time_inference
from zoo.bench.processes import time_limit
from zoo.bench.stand_in import write_stand_in
from zoo.bench.subject import ZOO, Subject
from zoo.bench.training import time_peer_alone, time_training, train_within
from zoo.data.datasets import read_parts
from zoo.hardware import choose_device, free_memory
from zoo.plugins.errors import first_line
from zoo.registry import read_registry
from zoo.registry.bases import NamedBase, pin
from zoo.training.stages import resolve_recipe

ROOT = Path(__file__).parent.parent
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
SMALL: dict[str, dict[str, Any]] = {
    "qwen3.5-2b": NARROW | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 32},
    "minicpm5-2b": NARROW | {"num_attention_heads": 4},
    "gemma-4-e2b": NARROW
    | {"num_attention_heads": 2, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}
"""The bases, and what `--small` changes in each."""
RECIPE, RECIPE_MEMORY = "v19", 14 * 10**9
ROWS_PER_STEP, ROUNDS = 320, 3
UNTIMED_SHARE, PART_SHARE = 0.45, 0.17
"""Of the time: for the parts that run side by side, and the most for each timed part."""


class Report:
    """One run. It prints each part's lines as soon as it has them."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.seconds = options, scratch, 60 * options.minutes
        self.started, self.failed = psutil.Process().create_time(), list[str]()
        self.registry, self.device = read_registry(), choose_device(options.device, options.precision)
        self.rows = read_parts({"train": [options.data]}, self.registry)["train"]
        self.rows_per_step, self.rounds = (8, 1) if options.small else (ROWS_PER_STEP, ROUNDS)
        self.subjects: dict[str, Subject] = {}
        self.tokens_a_second: dict[str, float] = {}

    def left(self, share: float = 1.0) -> float:
        """The seconds until this share of the time is used."""
        return self.started + share * self.seconds - time.time()

    def part(self, title: str, work: Callable[[], str], share: float = 1.0, most: float = 1.0) -> None:
        """Run `work` until `share` of the time is used, but for no more than the share `most`."""
        began = time.monotonic()
        try:
            if self.left(share) <= 0:
                raise TimeoutError("no time was left for it")
            with time_limit(min(self.left(share), most * self.seconds)):
                found = work()
        except Exception as error:  # whatever it is, the other parts still count
            self.failed.append(title)
            found = f"FAILED: {type(error).__name__}: {first_line(error)}"
        print(f"{title} ({time.monotonic() - began:.0f} s): {found}\n", end="", flush=True)

    def run(self) -> None:
        name, bases = self.device.name, self.options.base or list(SMALL)
        card = torch.cuda.get_device_name(name) if name.startswith("cuda") else name
        print(f"{card}, {self.device.memory / 1e9:.0f} GB, {self.device.dtype}, torch {torch.__version__}")
        # These time nothing, so they share the device. They also leave compiled kernels on disk for the rest.
        with ThreadPoolExecutor(1 + len(bases)) as pool:
            pool.submit(self.part, "GPU tests", self.tests)
            for base in bases:
                self.part(f"{base}, making it", partial(self.prepare, base))
                if base in self.subjects:
                    job = pool.submit(
                        self.part, f"{base}, {RECIPE}", partial(self.recipe, base), UNTIMED_SHARE
                    )
                    if not self.device.is_gpu or self.device.memory < (1 + len(bases)) * RECIPE_MEMORY:
                        job.result()
        timed = {"training": self.training, "latency": self.latency}
        for title, work in (timed | ({"the peer": self.peer} if self.options.peer_source else {})).items():
            for base in self.subjects:
                self.part(f"{base}, {title}", partial(work, base), most=PART_SHARE)
        print(f"Took {time.time() - self.started:.0f} s. Failed: {'; '.join(self.failed) or 'nothing'}.")

    def tests(self) -> str:
        files = [path for path in ROOT.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes()]
        workers = ["--dist=load"] if self.device.is_gpu else ["-n0"]
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=line", *workers, *files]
        with (log := self.scratch / "tests.log").open("w") as file:
            child = psutil.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT)
        try:
            code = child.wait(max(0, self.left(UNTIMED_SHARE)))
        except psutil.TimeoutExpired:
            code = None
            for process in (*child.children(recursive=True), child):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        lines = log.read_text(errors="replace").splitlines() or [""]
        if code == 0:
            return lines[-1].strip("= ")
        ended = [line for line in lines if re.search(r"\[ *\d+%\]", line)]
        counts = Counter(re.findall("PASSED|FAILED|ERROR|SKIPPED", "\n".join(ended)))
        print(*(line for line in lines if re.search(r"FAILED|ERROR|Error", line)), sep="\n")
        raise RuntimeError(f"out of time, after {dict(counts)}" if code is None else lines[-1].strip("= "))

    def prepare(self, name: str) -> str:
        base, folder = NamedBase.find(name, self.registry), self.scratch / name
        fields = copy.deepcopy(base.entry.stand_in)
        text = fields.get("text_config", fields)
        text |= SMALL[name] if self.options.small else {}
        texts = [f"{row.state} {row.question.dump()}" for row in self.rows]
        write_stand_in(fields, folder / "base", texts, self.device.name)
        files, with_peer = (
            pin(name, str(folder / "base"), None, base.plugin, base.options),
            bool(self.options.peer_source),
        )
        subject = Subject(files, text["num_hidden_layers"], None, self.device, folder, with_peer, "torch")
        self.subjects[name] = subject
        free_memory()
        return subject.notice or "done"

    def recipe(self, base: str) -> str:
        (stage,) = resolve_recipe(RECIPE, self.registry, {"window": 512} if self.options.small else {})
        found = train_within(self.subjects[base], self.rows, stage.settings, RECIPE_MEMORY)
        checkpointing = "on" if found["checkpointing"] else "off"
        return (
            f"trains within {RECIPE_MEMORY / 1e9:.0f} GB; {_peak(found)}; {found['pass_tokens']:,} tokens a pass; "
            f"checkpointing {checkpointing}"
        )

    def training(self, base: str) -> str:
        found = time_training(self.subjects[base], self.rows, self.rows_per_step, self.rounds, None, True)
        ours, mfu = found["sides"][ZOO], f"{found['mfu']:.1%}" if found["mfu"] else "unknown for this device"
        self.tokens_a_second[base] = ours["tokens_a_second"]
        return (
            f"MFU {mfu}; {found['share_of_matmul']:.0%} of the matmul rate; {ours['tokens_a_second']:,.0f} tokens/s; "
            f"{_peak(ours)}; {ours['pass_tokens']:,} tokens a pass; {'not ' * (not found['compiled'])}compiled\n"
            f"  profile: {_shares(ours['profile'])}"
        )

    def latency(self, base: str) -> str:
        subject = copy.copy(self.subjects[base])
        subject.peer_absent = "it is timed in training only"
        return "".join(
            f"\n  {name}, {found['tokens']:,} tokens: {found['ms'][ZOO]:,.1f} ms; "
            f"profile: {_shares(found['profiles'][ZOO])}"
            for name, found in time_inference(subject, self.rounds, True)["workloads"].items()
        )

    def peer(self, base: str) -> str:
        source = self.options.peer_source
        found = time_peer_alone(self.subjects[base], self.rows, self.rows_per_step, self.rounds, source)
        theirs, ours = found["tokens_a_second"], self.tokens_a_second.get(base)
        return f"{theirs:,.0f} tokens/s; {_peak(found)}" + (
            f"; we are {ours / theirs:.2f}x that" if ours else ""
        )


def _peak(found: dict[str, Any]) -> str:
    megabytes = found["gpu_peak_mb"] or (found["memory"] or {}).get("peak_mb")
    return f"peak memory {megabytes * 2**20 / 1e9:.1f} GB" if megabytes else "peak memory unknown"


def _shares(profile: dict[str, float]) -> str:
    return ", ".join(f"{kind} {share:.0%}" for kind, share in profile.items())


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--base", action="append", choices=SMALL, help="may be repeated; by default all three"
    )
    parser.add_argument("--small", action="store_true", help="four narrow layers of each base, for a CPU")
    parser.add_argument("--minutes", type=float, default=7.7, help="the time for all of it")
    parser.add_argument("--data", default="starter", help="the rows that training is timed on")
    parser.add_argument("--peer-source", type=Path, help="strands-decider's unpacked source distribution")
    parser.add_argument("--device")
    parser.add_argument("--precision", default="auto")
    with tempfile.TemporaryDirectory() as scratch:
        (report := Report(parser.parse_args(arguments), Path(scratch))).run()
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
