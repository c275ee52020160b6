"""A lesson: one pass through the training loop, from its start to the files that it leaves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import save_file

from zoo.data.rows import DEFAULT_FAMILY, Row
from zoo.files import digest_of, write_json
from zoo.model.layouts import Asked
from zoo.model.sight import storing
from zoo.model.spec import VisionSpec
from zoo.model.tensors import Tensors, snapshot
from zoo.model.weights import PROJECTOR, Weights
from zoo.plugins import Device, InputError
from zoo.progress import say, say_once
from zoo.registry import Registry
from zoo.registry.bases import Pinned
from zoo.registry.recipes import Settings
from zoo.store import Step
from zoo.training.captioner import Captioner
from zoo.training.compiling import is_worthwhile
from zoo.training.frozen import Frozen
from zoo.training.grounding import ground
from zoo.training.loop import Loop, seed_torch
from zoo.training.schedule import Draw, schedule
from zoo.training.student import Student
from zoo.training.teaching import with_targets
from zoo.training.team import Team, current_team

MAX_STORED_QUESTIONS = 16
RECORD = "run.json"


@dataclass(frozen=True)
class Start:
    """What a lesson begins with. Whatever is None is drawn afresh, seeded by `name`."""

    base: Pinned
    layers: int
    depths: Sequence[int]
    vision: VisionSpec | None
    name: str
    weights: Weights | None = None
    projector: Tensors | None = None

    def learner(self, settings: Settings, device: Device) -> Student | Captioner:
        seed_torch(self.name)
        if settings.objective == "caption" and self.vision:
            return Captioner(self.base, settings, device, self.vision, self.projector)
        arguments = (self.weights, self.depths, self.vision, self.projector)
        return Student(self.base, self.layers, settings, device, *arguments)


@dataclass(frozen=True)
class Briefing:
    """What the other processes of a team need to join in a lesson that its leader has prepared."""

    start: Start
    lesson: "Lesson"
    steps: list[list[Draw]]
    longest: int
    compiles: bool
    device: Device
    """The leader's."""

    def follow(self, device: Device, team: Team) -> None:
        lesson = self.lesson
        with torch.random.fork_rng(devices=[]):
            learner = self.start.learner(lesson.settings, replace(device, dtype=self.device.dtype))
            with storing(learner.sight, lesson.rows):
                if self.compiles and isinstance(learner, Student):
                    learner.compile()
                loop = Loop(learner, lesson.seed, learner.fit_to_memory(self.longest), team)
                loop.run(self.steps, lesson.step, lesson.title)


@dataclass(frozen=True)
class Lesson:
    title: str
    settings: Settings
    rows: list[Row]
    seed: str
    step: Step

    def learn(self, start: Start, device: Device, registry: Registry, folder: Path) -> None:
        settings, rows = self.settings, with_targets(self.rows, registry, device)
        with torch.random.fork_rng(devices=[]):
            learner = start.learner(settings, device)
            say_once(learner.advice.notice)
            with storing(learner.sight, rows):
                if learner.sight and start.projector is None:
                    is_wanted = settings.projector_start == "fitted"
                    learner.is_aligned = is_wanted and ground(
                        learner.sight, learner.torso, learner.prompter.tokens, rows
                    )
                record = self._train(start, learner, rows)
        for leftover in folder.rglob(".*"):  # of a write that a kill cut short
            leftover.unlink()
        write_json(folder / RECORD, record)
        if isinstance(learner, Captioner):
            save_file(snapshot(learner.sight.projector or torch.nn.Identity()), folder / PROJECTOR)
            return
        changes = {
            "start": start.name,
            "ordinal_smoothing": settings.ordinal_smoothing,
            "questions": fixed_questions(rows),
            "image_temperatures": {},
            # An image stage may have no text rows to refit on, so it keeps its start's text temperatures.
            "temperatures": learner.spec.temperatures if any(row.images for row in rows) else {},
        }
        for head in range(len(learner.heads)):
            learner.weights(head).with_spec(**changes).save(folder / str(head))

    def _train(self, start: Start, learner: Student | Captioner, rows: list[Row]) -> dict[str, Any]:
        lengths = [len(learner.prompt(Draw(row, Asked(row.question))) or ()) for row in rows]
        window, skipped = learner.prompter.spec.window, lengths.count(0)
        if skipped == len(rows):
            raise InputError(f"{self.title}: no training row fits the context window of {window} tokens")
        if skipped:
            say(
                f"{self.title}: skipping {skipped} of {len(rows)} rows, which exceed the context window of {window}"
            )
        steps = schedule(rows, self.settings, self.seed, lengths)
        if isinstance(learner, Student):
            steps = self._anchored(steps, learner)
        team = current_team()
        loop = Loop(learner, self.seed, learner.fit_to_memory(max(lengths)), team)
        tokens = sum(map(len, steps)) * fmean(lengths)
        compiles = is_worthwhile(4 * learner.frozen_parameters * tokens / team.size, learner.device)
        with team.training(Briefing(start, self, steps, max(lengths), compiles, learner.device)):
            if compiles and isinstance(learner, Student):
                learner.compile()
            record = loop.run(steps, self.step, self.title)
        return {
            "rows": len(rows),
            "steps": len(steps),
            "too_long": skipped,
            "teacher_rows": sum(bool(row.teacher) for row in rows),
            "anchor_rows": len({id(draw.row) for step in steps for draw in step if draw.anchor is not None}),
            "parameters": learner.frozen_parameters,
            "trained_parameters": sum(parameter.numel() for parameter in loop.parameters),
            "device": learner.device.name,
            "dtype": learner.device.dtype,
            "notice": learner.advice.notice,
            "processes": team.size,
            **record,
        }

    def _anchored(self, steps: list[list[Draw]], student: Student) -> list[list[Draw]]:
        settings = self.settings
        wanted = [
            draw
            for step in steps
            for draw in step
            if (settings.kl_only_weight if draw.row.kl_only else settings.anchor_weight)
            and draw.row.question.type not in settings.anchor_skip
        ]
        if wanted and not student.torso.causal:
            say(
                f"{student.base.name} is an encoder, with no answers of its own: it trains without the anchor"
            )
        if not wanted or not student.torso.causal:
            return steps
        answers = Frozen(student.base, student.device, student.sight).anchors(wanted)
        anchors = dict(zip(map(id, wanted), answers, strict=True))
        return [[replace(draw, anchor=anchors.get(id(draw))) for draw in step] for step in steps]


def fixed_questions(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """The rows' questions by name, if they are a fixed few: each is asked of several states."""
    counts: Counter[str] = Counter()
    first: dict[str, Row] = {}
    for row in rows:
        key = digest_of(row.question.dump())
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
