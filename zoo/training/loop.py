"""The one training loop."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from zoo.files import digest_of, replacing
from zoo.model.answers import Floats
from zoo.model.prompts import Prompt, Prompter, batches
from zoo.plugins import CheckError, WindowError
from zoo.progress import progress
from zoo.registry.recipes import Settings
from zoo.training.losses import Targets
from zoo.training.schedule import Draw
from zoo.training.student import Student

SAVE_EVERY_SECONDS = 45
PARTIAL = "partial.pt"
MAX_GRADIENT_NORM = 1.0


def seed_torch(*parts: Any) -> None:
    torch.manual_seed(int(digest_of(parts)[:15], 16))


def default_lr(width: int) -> float:
    """Wider torsos need smaller steps: 1e-3 at width 384, 6e-4 at 576, 1.2e-4 at 2,048."""
    return 1e-3 * min(2.0, (384 / width) ** 1.25)


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear rise, then a cosine to zero. No step has a rate of zero, so even a run of one learns."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def prompt_for(prompter: Prompter, draw: Draw) -> Prompt | None:
    """None if the row does not fit the window."""
    try:
        return prompter.prompts(draw.row.state, [draw.asked])[0]
    except WindowError:
        return None


def _optimiser(student: Student, settings: Settings) -> torch.optim.Optimizer:
    lr = settings.lr or student.advice.lr or default_lr(student.torso.width)
    head_lr, head = settings.head_lr or lr, list(student.heads.parameters())
    groups: list[dict[str, Any]] = [
        {"params": list(student.factors.values()), "peak": lr, "weight_decay": 0.0},
        {"params": [p for p in head if p.ndim > 1], "peak": head_lr, "weight_decay": settings.weight_decay},
        {"params": [p for p in head if p.ndim <= 1], "peak": head_lr, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), eps=1e-8, fused=True)


class Loop:
    """Trains a student on a schedule, and resumes from `folder` if an earlier attempt saved there."""

    def __init__(self, student: Student, settings: Settings, seed: str, budget: int) -> None:
        self.student, self.settings, self.seed, self.budget = student, settings, seed, budget
        self.optimiser = _optimiser(student, settings)
        self.record: dict[str, Any] = {"losses": [], "tokens": 0, "seconds": 0.0}

    def run(
        self, steps: Sequence[Sequence[Draw]], anchors: Mapping[int, Floats], folder: Path, title: str
    ) -> dict[str, Any]:
        """`anchors` holds the frozen base's answer for the `id` of each draw that has one."""
        self._resume(folder / PARTIAL)
        losses, saved = self.record["losses"], time.monotonic()
        with progress(title, len(steps), len(losses)) as advance:
            for number in range(len(losses), len(steps)):
                started = time.monotonic()
                losses.append(self.step(steps[number], anchors, number, len(steps)))
                self.record["seconds"] += time.monotonic() - started
                advance(note=f"loss {sum(losses[-20:]) / len(losses[-20:]):.3f}")
                if time.monotonic() - saved > SAVE_EVERY_SECONDS:
                    self._save(folder / PARTIAL)
                    saved = time.monotonic()
        (folder / PARTIAL).unlink(missing_ok=True)
        return self.record

    def step(self, draws: Sequence[Draw], anchors: Mapping[int, Floats], number: int, steps: int) -> float:
        student, settings = self.student, self.settings
        fitting = [(draw, prompt) for draw in draws if (prompt := prompt_for(student.prompter, draw))]
        if not fitting:
            return 0.0
        prompts = [prompt for _, prompt in fitting]
        targets = Targets.of([d.row for d, _ in fitting], [anchors.get(id(d)) for d, _ in fitting], settings)
        seed_torch(self.seed, number)  # dropout then repeats exactly after a resume
        total = 0.0
        for rows in batches(prompts, self.budget):
            each_head = student.logits([prompts[row] for row in rows])
            loss = torch.stack(
                [targets.loss(rows, logits, settings.brier_weight) for logits in each_head]
            ).mean()
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters.values(), MAX_GRADIENT_NORM, foreach=True)
        if not math.isfinite(total + norm.item()):
            raise CheckError(
                f"the loss or its gradient became NaN or infinite at step {number + 1} of {steps}; "
                "try a lower `lr`, or `--precision fp32`"
            )
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * rate_factor(number, steps, settings.warmup)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.record["tokens"] += sum(map(len, prompts))
        return total

    def _save(self, path: Path) -> None:
        values = {name: parameter.detach() for name, parameter in self.student.parameters.items()}
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(
                {"values": values, "optimiser": self.optimiser.state_dict(), "record": self.record}, file
            )

    def _resume(self, path: Path) -> None:
        if path.exists():
            saved = torch.load(path, map_location="cpu", weights_only=True)
            for name, parameter in self.student.parameters.items():
                parameter.data.copy_(saved["values"][name])
            self.optimiser.load_state_dict(saved["optimiser"])
            self.record = saved["record"]
