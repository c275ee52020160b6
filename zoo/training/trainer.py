"""The one training loop."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import torch

from zoo.files import digest_of
from zoo.model.passes import OutOfMemory, halved, unless_out_of_memory
from zoo.plugins import CheckError
from zoo.plugins.encoding import PassSizes
from zoo.plugins.layout import Prompt, batches
from zoo.progress import logger, progress
from zoo.signals import Held, defer_signals
from zoo.store import Artifact
from zoo.training.distributed import ProcessGroup
from zoo.training.module import Loss, TrainingModule
from zoo.training.sampler import Sample
from zoo.training.trackers import tracking

SAVE_EVERY_SECONDS = 45
MAX_GRADIENT_NORM = 1.0
FIRST_LOSS_SCALE, MOST_OVERFLOWS = 2.0**12, 20
"""In fp16. Each overflow halves the scale, and the step is done again."""


def seed_torch(*parts: Any) -> None:
    torch.manual_seed(int(digest_of(parts)[:15], 16))


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear rise, then a cosine to zero. No step has a rate of zero, so even a run of one learns."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


class Prepared(NamedTuple):
    """A step's work on the host: the prompts of its `samples`, and their loss, unless none fits the window."""

    samples: Sequence[Sample]
    prompts: list[Prompt]
    loss_of: Loss | None


class Trainer:
    """The optimiser and its loop, which resumes from an earlier attempt. Each process takes some of a step's rows."""

    def __init__(
        self, module: TrainingModule, seed: str, budget: int, group: ProcessGroup | None = None
    ) -> None:
        self.module, self.seed, self.group = module, seed, group or ProcessGroup()
        self._set_budget(budget)
        self.prompt_tokens = budget
        """The most for rows that share a prompt. It never changes, since all processes must write the same ones."""
        groups = [params for params in module.groups() if params.parameters]
        self.parameters = [parameter for params in groups for parameter in params.parameters]
        settings = [{"params": g.parameters, "peak": g.lr, "weight_decay": g.weight_decay} for g in groups]
        self.optimiser = torch.optim.AdamW(settings, betas=(0.9, 0.95), eps=1e-8, fused=True)
        is_fp16 = module.device.dtype == "fp16"
        self.scaler = torch.GradScaler(module.torso.device.type, FIRST_LOSS_SCALE, enabled=is_fp16)
        self.record: dict[str, Any] = {"losses": [], "tokens": 0, "seconds": 0.0}
        self.upcoming: Sequence[Sample] = ()
        """The next step's samples, if they are known. The host prepares them while the device works on this one's."""
        self._ready = Prepared((), [], None)
        self._held, self._agreed_signal = Held(), 0

    def run(self, steps: Sequence[Sequence[Sample]], stored: Artifact, title: str) -> dict[str, Any]:
        group = self.group
        state = stored.checkpoint() if group.is_main_process else None
        if group.size > 1:  # all start from the main process's weights
            state = group.broadcast(state or self._state())
        if state:
            self._restore(state)
        losses, saved = self.record["losses"], time.monotonic()
        if losses and group.is_main_process:
            logger.info(f"{title}: resuming after step {len(losses):,} of {len(steps):,}")
        with (
            defer_signals() as self._held,
            tracking(title, stored.key) if group.is_main_process else nullcontext(_ignore) as log,
            progress(title, len(steps), len(losses))
            if group.is_main_process
            else nullcontext(_ignore) as advance,
        ):
            for number, loss in enumerate(losses, 1):
                log(number, {"loss": loss})
            for number in range(len(losses), len(steps)):
                started, self.upcoming = (
                    time.monotonic(),
                    steps[number + 1] if number + 1 < len(steps) else (),
                )
                losses.append(self.step(steps[number], number, len(steps)))
                self.record["seconds"] += time.monotonic() - started
                rate = self.optimiser.param_groups[0]["lr"]
                log(number + 1, {"loss": losses[-1], "lr": rate, "tokens": self.record["tokens"]})
                advance(note=f"loss {sum(losses[-20:]) / len(losses[-20:]):.3f}")
                stop = self._held.number if group.size == 1 else self._agreed_signal
                if group.is_main_process and (stop or time.monotonic() - saved > SAVE_EVERY_SECONDS):
                    stored.save_checkpoint(self._state())
                    saved = time.monotonic()
                if stop:
                    if group.is_main_process:
                        logger.info(
                            f"{title}: saved after step {number + 1:,}; run the same command to resume"
                        )
                    self._held.number, self._agreed_signal = stop, 0
                    self._held.release()
        return self.record

    def step(self, samples: Sequence[Sample], number: int, steps: int) -> float:
        """Take one step of the optimiser. The host waits for the device once, or twice among several processes."""
        _, prompts, loss_of = self._prepared(samples)
        if loss_of is None:
            return 0.0
        for params in self.optimiser.param_groups:
            params["lr"] = params["peak"] * rate_factor(number, steps, self.module.settings.warmup)
        for _ in range(MOST_OVERFLOWS if self.scaler.is_enabled() else 1):
            figures = self._update(self._gradients(loss_of, prompts, number))
            if self.upcoming:
                self._ready = self._prepared(self.upcoming)
            loss, norm = figures.tolist()
            if math.isfinite(loss + norm):
                self.record["tokens"] += sum(map(len, prompts))
                return loss
            if not math.isfinite(loss):
                break
        raise CheckError(
            f"the loss or its gradient became NaN or infinite at step {number + 1} of {steps}; "
            "try a lower `lr`, or `--precision fp32`"
        )

    def _prepared(self, samples: Sequence[Sample]) -> Prepared:
        if samples is self._ready.samples:
            return self._ready
        fitting, prompts = self.module.prompts(samples, self.prompt_tokens)
        return Prepared(samples, prompts, self.module.objective(fitting, prompts) if fitting else None)

    def _update(self, loss: torch.Tensor) -> torch.Tensor:
        """Queue the weights' update, which the scaler skips after an overflow. Returns the loss and the norm, [2]."""
        loss, self._agreed_signal = self.group.all_reduce(self.parameters, loss, self._held.number)
        self.scaler.scale(loss)  # which starts the scaler, also in a process that had no rows
        self.scaler.unscale_(self.optimiser)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return torch.stack([loss, norm])

    def _gradients(self, loss_of: Loss, prompts: Sequence[Prompt], number: int) -> torch.Tensor:
        """Back-propagate this process's rows, and return their loss. If memory runs out, start again with less."""
        mine = self.group.share([len(prompt) for prompt in prompts])
        while True:
            # Dropout then repeats exactly after a resume, and differs between processes.
            seed_torch(self.seed, number, *([] if self.group.is_main_process else [self.group.rank]))
            total = self.parameters[0].new_zeros(())
            for places in batches([prompts[row] for row in mine], self.budget):
                rows = [mine[place] for place in places]
                if (loss := unless_out_of_memory(partial(self._backward, loss_of, rows))) is None:
                    break
                total += loss
            else:
                return total
            self.optimiser.zero_grad()
            self._ask_for_less([len(prompts[row]) for row in rows])

    def _backward(self, loss_of: Loss, rows: list[int]) -> torch.Tensor:
        loss = loss_of(rows)
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _set_budget(self, tokens: int) -> None:
        self.budget, self.module.torso.pass_sizes = tokens, PassSizes(tokens)

    def _ask_for_less(self, lengths: list[int]) -> None:
        module, where = self.module, f"{self.module.device.name} ran out of memory"
        is_free_to_choose = module.settings.checkpointing is None and module.advice.checkpointing is None
        # A GPU pads a pass up to the budget, so there even one row can need less under a smaller one.
        if len(lengths) > 1 or (module.device.is_gpu and self.budget > lengths[0]):
            self._set_budget(halved(module.device.name, min(self.budget, sum(lengths))))
        elif is_free_to_choose and module.can_checkpoint and not module.is_checkpointing:
            logger.warning(f"{where}; going on with activation checkpointing")
            module.start_checkpointing()
            self._set_budget(module.fit_to_memory(lengths[0]))
        else:
            hint = "`checkpointing = true`, " * (module.can_checkpoint and not module.is_checkpointing)
            raise OutOfMemory(
                f"{where} on a single row of {lengths[0]:,} tokens; try {hint}a smaller `window` or fewer layers"
            )

    def _state(self) -> bytes:
        """The budgets decide how sums are rounded, so an exact resume needs them too."""
        state = {
            "values": [parameter.detach() for parameter in self.parameters],
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "record": self.record,
            "budget": self.budget,
            "prompt_tokens": self.prompt_tokens,
            "checkpointing": self.module.is_checkpointing,
        }
        torch.save(state, buffer := BytesIO())
        return buffer.getvalue()

    def _restore(self, state: bytes) -> None:
        """A checkpoint of an earlier version has only the values, the optimiser, the record and the budget."""
        saved = torch.load(BytesIO(state), map_location="cpu", weights_only=True)
        for parameter, value in zip(self.parameters, saved["values"], strict=True):
            parameter.data.copy_(value)
        self.optimiser.load_state_dict(saved["optimiser"])
        if saved.get("scaler"):
            self.scaler.load_state_dict(saved["scaler"])
        if saved.get("checkpointing") and self.module.settings.checkpointing is None:
            self.module.start_checkpointing()
            self.budget = self.module.fit_to_memory(1)
        self.record, self.prompt_tokens = saved["record"], saved.get("prompt_tokens", saved["budget"])
        self._set_budget(min(self.budget, saved["budget"]))


def _ignore(*_: Any, **__: Any) -> None:
    pass
