"""A stage job: one pass through the training loop, from its first weights to the files that it leaves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import save_file

from zoo.data.rows import DEFAULT_FAMILY, Row
from zoo.data.splits import by_state
from zoo.files import write_json
from zoo.hardware import free_memory
from zoo.model.images import storing
from zoo.model.spec import VisionSpec
from zoo.model.weights import PROJECTOR, Weights
from zoo.plugins import Device, InputError
from zoo.plugins.layout import OrderedQuestion
from zoo.plugins.manager import plugin
from zoo.plugins.tensors import Tensors, snapshot
from zoo.progress import logger, warn_once
from zoo.registry import Registry
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings
from zoo.store import Artifact
from zoo.training.caption_module import CaptionModule
from zoo.training.compiling import is_worthwhile
from zoo.training.decision_module import DecisionModule
from zoo.training.distributed import ProcessGroup, current_group
from zoo.training.losses import balanced
from zoo.training.module import TrainingModule, as_advised
from zoo.training.reference_lm import ReferenceLM
from zoo.training.sampler import Sample, schedule, with_extras
from zoo.training.teaching import with_targets
from zoo.training.trainer import Trainer, seed_torch

MAX_STORED_QUESTIONS = 16
COUNTED_SAMPLES = 256
RECORD = "run.json"
Steps = list[list[Sample]]


@dataclass(frozen=True)
class InitState:
    """What a job begins with. Whatever is None is drawn afresh, seeded by `name`."""

    base: Pinned
    layers: int
    depths: Sequence[int]
    vision: VisionSpec | None
    name: str
    weights: Weights | None = None
    projector: Tensors | None = None

    def module(
        self, settings: Settings, device: Device, rows: Sequence[Row]
    ) -> DecisionModule | CaptionModule:
        seed_torch(self.name)
        if settings.objective == "caption" and self.vision:
            return CaptionModule(self.base, settings, device, self.vision, self.projector, rows)
        arguments = (self.weights, self.depths, self.vision, self.projector, rows)
        return DecisionModule(self.base, self.layers, settings, device, *arguments)


@dataclass(frozen=True)
class SharedJob:
    """A job that the main process has prepared, with all that the other processes need to join in."""

    start: InitState
    job: "StageJob"
    steps: Steps
    longest: int
    compiles: bool
    device: Device
    """The main process's."""

    def follow(self, device: Device, group: ProcessGroup) -> None:
        with torch.random.fork_rng(devices=[]):
            module = self.start.module(
                self.job.settings, replace(device, dtype=self.device.dtype), self.job.rows
            )
            with module.storing(self.job.rows):
                self.train(module, group)

    def train(self, module: DecisionModule | CaptionModule, group: ProcessGroup) -> dict[str, Any]:
        if self.compiles and isinstance(module, DecisionModule):
            module.compile()
        first = list(islice(chain.from_iterable(self.steps), COUNTED_SAMPLES))
        trainer = Trainer(module, self.job.seed, module.fit_to_memory(self.longest, first), group)
        record = trainer.run(self.steps, self.job.step, self.job.title)
        return {"trained_parameters": sum(parameter.numel() for parameter in trainer.parameters), **record}


@dataclass(frozen=True)
class StageJob:
    """The training of one stage, or of one member of its soup. `step` is where its result is stored."""

    title: str
    settings: Settings
    rows: list[Row]
    seed: str
    step: Artifact

    def learn(self, start: InitState, device: Device, registry: Registry, folder: Path) -> None:
        settings, rows = self.settings, with_targets(self.rows, registry, device)
        rows = balanced(rows) if settings.balance else rows
        with torch.random.fork_rng(devices=[]):
            anchored = self._anchored_steps(start, device, rows)
            module = start.module(settings, device, rows)
            warn_once(module.advice.notice)
            with module.storing(rows):
                record = self._train(start, module, rows, anchored)
        for leftover in list(folder.rglob(".*")):  # of a write that a kill cut short
            leftover.rmdir() if leftover.is_dir() else leftover.unlink()
        write_json(folder / RECORD, record)
        if isinstance(module, CaptionModule):
            save_file(snapshot(module.image_encoder.projector or torch.nn.Identity()), folder / PROJECTOR)
            return
        changes = {
            "start": start.name,
            "ordinal_smoothing": settings.ordinal_smoothing,
            "questions": fixed_questions(rows),
            "image_temperatures": {},
            # An image stage may have no text rows to refit on, so it keeps its start's text temperatures.
            "temperatures": module.spec.temperatures if any(row.images for row in rows) else {},
        }
        for head in range(len(module.heads)):
            module.weights(head).with_spec(**changes).save(folder / str(head))

    def _train(
        self,
        start: InitState,
        module: DecisionModule | CaptionModule,
        rows: list[Row],
        anchored: Steps | None,
    ) -> dict[str, Any]:
        lengths = _lengths(module, rows)
        prompt, skipped = module.prompt_encoder.spec, lengths.count(0)
        if skipped == len(rows):
            raise InputError(
                f"{self.title}: no training row fits the context window of {prompt.window} tokens"
            )
        if skipped:
            logger.warning(
                f"{self.title}: skipping {skipped} of {len(rows)} rows, which exceed the context window of "
                f"{prompt.window}"
            )
        steps = anchored or schedule(rows, self.settings, self.seed, lengths)
        if isinstance(module, DecisionModule):
            steps = with_extras(steps, module.class_names(rows), len(rows), self.seed)
        group, tokens = current_group(), sum(map(len, steps)) * fmean(lengths)
        if module.prompt_encoder.layout.reads_state_alone:
            tokens *= len(by_state(rows)) / len(rows)
        compiles = is_worthwhile(4 * module.torso_parameters * tokens / group.size, module.device)
        shared = SharedJob(start, self, steps, max(lengths), compiles, module.device)
        with group.training(shared):
            record = shared.train(module, group)
        return {
            "rows": len(rows),
            "steps": len(steps),
            "too_long": skipped,
            "teacher_rows": sum(bool(row.teacher) for row in rows),
            "anchor_rows": len(
                {id(sample.row) for step in steps for sample in step if sample.anchor is not None}
            ),
            "parameters": module.torso_parameters,
            "device": module.device.name,
            "dtype": module.device.dtype,
            "notice": module.advice.notice,
            "processes": group.size,
            **record,
        }

    def _wants_anchor(self, row: Row) -> bool:
        settings = self.settings
        weight = settings.kl_only_weight if row.kl_only else settings.anchor_weight
        return bool(weight) and row.question.type not in settings.anchor_skip

    def _anchored_steps(self, start: InitState, device: Device, rows: list[Row]) -> Steps | None:
        """The steps with their anchors, if they have any. The student is not in memory beside the anchor's model."""
        settings, lengths, eyes = self.settings, [1] * len(rows), None
        if settings.objective == "caption" or not any(map(self._wants_anchor, rows)):
            return None
        if settings.tokens_per_step or any(row.images for row in rows):
            # Only the student can tell the rows' lengths, and how its projector starts. It is made again later.
            student = start.module(settings, device, rows)
            eyes = student.image_encoder
            with storing(eyes, rows):
                lengths = _lengths(student, rows)
            del student
            free_memory()
        steps = schedule(rows, settings, self.seed, lengths)
        wanted = [sample for step in steps for sample in step if self._wants_anchor(sample.row)]
        advice = plugin(start.base.plugin).call("training", base=start.base.files(), device=device)
        with storing(eyes, rows):
            answers = ReferenceLM(start.base, as_advised(device, advice), eyes).anchors(wanted)
        anchors = dict(zip(map(id, wanted), answers, strict=True))
        return [[replace(sample, anchor=anchors.get(id(sample))) for sample in step] for step in steps]


def _lengths(module: TrainingModule, rows: Sequence[Row]) -> list[int]:
    """Each row's tokens, or 0 if it does not fit the window."""
    return [len(module.prompt(Sample(row, OrderedQuestion(row.question))) or ()) for row in rows]


def fixed_questions(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """The rows' questions by name, if they are a fixed few: each is asked of several states."""
    counts: Counter[str] = Counter()
    first: dict[str, Row] = {}
    for row in rows:
        key = row.question.key
        counts[key] += 1
        first.setdefault(key, row)
        if len(first) > MAX_STORED_QUESTIONS:
            return {}
    if min(counts.values()) < 2:
        return {}
    questions: dict[str, dict[str, Any]] = {}
    for _, row in sorted(first.items(), key=lambda item: (item[1].family, item[0])):
        stem = "decision" if row.family == DEFAULT_FAMILY else row.family
        names = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(first) + 1))
        questions[next(name for name in names if name not in questions)] = row.question.dump()
    return questions
