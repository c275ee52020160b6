"""The one training loop."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from zoo.files import digest_of, replacing
from zoo.model.prompts import batches
from zoo.plugins import CheckError
from zoo.progress import progress
from zoo.training.learner import Learner
from zoo.training.schedule import Draw
from zoo.training.trackers import tracking

SAVE_EVERY_SECONDS = 45
PARTIAL = "partial.pt"
MAX_GRADIENT_NORM = 1.0


def seed_torch(*parts: Any) -> None:
    torch.manual_seed(int(digest_of(parts)[:15], 16))


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear rise, then a cosine to zero. No step has a rate of zero, so even a run of one learns."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


class Loop:
    """Trains on a schedule, and resumes from `folder` if an earlier attempt saved there."""

    def __init__(self, learner: Learner, seed: str, budget: int) -> None:
        self.learner, self.seed, self.budget = learner, seed, budget
        groups = [group for group in learner.groups() if group.parameters]
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        settings = [{"params": g.parameters, "peak": g.lr, "weight_decay": g.weight_decay} for g in groups]
        self.optimiser = torch.optim.AdamW(settings, betas=(0.9, 0.95), eps=1e-8, fused=True)
        self.record: dict[str, Any] = {"losses": [], "tokens": 0, "seconds": 0.0}

    def run(self, steps: Sequence[Sequence[Draw]], folder: Path, title: str) -> dict[str, Any]:
        self._resume(folder / PARTIAL)
        losses, saved = self.record["losses"], time.monotonic()
        with tracking(title, folder.name) as log, progress(title, len(steps), len(losses)) as advance:
            for number, loss in enumerate(losses, 1):
                log(number, {"loss": loss})
            for number in range(len(losses), len(steps)):
                started = time.monotonic()
                losses.append(self.step(steps[number], number, len(steps)))
                self.record["seconds"] += time.monotonic() - started
                rate = self.optimiser.param_groups[0]["lr"]
                log(number + 1, {"loss": losses[-1], "lr": rate, "tokens": self.record["tokens"]})
                advance(note=f"loss {sum(losses[-20:]) / len(losses[-20:]):.3f}")
                if time.monotonic() - saved > SAVE_EVERY_SECONDS:
                    self._save(folder / PARTIAL)
                    saved = time.monotonic()
        (folder / PARTIAL).unlink(missing_ok=True)
        return self.record

    def step(self, draws: Sequence[Draw], number: int, steps: int) -> float:
        fitting = [(draw, prompt) for draw in draws if (prompt := self.learner.prompt(draw))]
        if not fitting:
            return 0.0
        prompts = [prompt for _, prompt in fitting]
        loss_of = self.learner.objective([draw for draw, _ in fitting], prompts)
        seed_torch(self.seed, number)  # dropout then repeats exactly after a resume
        total = 0.0
        for rows in batches(prompts, self.budget):
            loss = loss_of(rows)
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        if not math.isfinite(total + norm.item()):
            raise CheckError(
                f"the loss or its gradient became NaN or infinite at step {number + 1} of {steps}; "
                "try a lower `lr`, or `--precision fp32`"
            )
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * rate_factor(number, steps, self.learner.settings.warmup)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.record["tokens"] += sum(map(len, prompts))
        return total

    def _save(self, path: Path) -> None:
        values = [parameter.detach() for parameter in self.parameters]
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(
                {"values": values, "optimiser": self.optimiser.state_dict(), "record": self.record}, file
            )

    def _resume(self, path: Path) -> None:
        if path.exists():
            saved = torch.load(path, map_location="cpu", weights_only=True)
            for parameter, value in zip(self.parameters, saved["values"], strict=True):
                parameter.data.copy_(value)
            self.optimiser.load_state_dict(saved["optimiser"])
            self.record = saved["record"]
