"""A run: one course with one seed, as stored steps, and then its temperatures."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from zoo.data.rows import DEFAULT_FAMILY, Row, rows_digest
from zoo.data.splits import Splits, seen_marks
from zoo.files import digest_of, write_json
from zoo.model.answers import Floats
from zoo.model.layouts import Asked
from zoo.model.weights import Weights
from zoo.packages.writing import package
from zoo.plugins import Device, InputError
from zoo.progress import say
from zoo.registry.bases import Pinned
from zoo.registry.recipes import ARCHITECTURE, Settings
from zoo.scoring.scorer import Scorer
from zoo.store import Step
from zoo.training.averaging import average
from zoo.training.course import Course
from zoo.training.frozen import Frozen
from zoo.training.loop import Loop, prompt_for, seed_torch
from zoo.training.schedule import Draw, schedule
from zoo.training.student import Student
from zoo.training.teaching import Source, with_targets
from zoo.training.temperatures import fit_temperatures

MAX_STORED_QUESTIONS = 16
RECORD = "run.json"
NOT_IN_KEY = {"data", "max_rows", "layers", "teacher", "teacher_types", "teacher_agree", "members"}
"""Settings whose effect reaches a step's key through its rows, its depth or its teachers."""


@dataclass(frozen=True)
class Lesson:
    """One pass through the training loop."""

    title: str
    settings: Settings
    rows: list[Row]
    seed: str
    step: Step


class Run:
    """With `depths`, it trains a head at each, and its steps hold a folder for each."""

    def __init__(
        self,
        course: Course,
        splits: Splits,
        seed: int,
        device: Device,
        title: str,
        depths: Sequence[int] = (),
    ) -> None:
        self.course, self.splits, self.seed, self.device = course, splits, seed, device
        self.title, self.depths = title, list(depths)

    @cached_property
    def base(self) -> Pinned:
        return self.course.start.weights.spec.base if self.course.start else self.course.base.pinned

    @cached_property
    def first_weights(self) -> str:
        """Names what the first stage starts from."""
        if self.course.start:
            return self.course.start.digest
        settings = self.course.stages[0].settings
        init_seed = self.seed if settings.init_seed is None else settings.init_seed
        return digest_of({**settings.model_dump(include=set(ARCHITECTURE)), "init_seed": init_seed})

    @cached_property
    def lessons(self) -> list[list[Lesson]]:
        """For each stage, a lesson for each member of its soup."""
        course, stages = self.course, []
        parents = [self.first_weights]
        for number, stage in enumerate(course.stages):
            rows, members = course.rows(stage, self.splits), []
            teachers = {
                t: Source(t.model, course.registry).identity for t in {t for r in rows for t in r.teachers}
            }
            inputs = {
                "base": self.base.identity,
                "layers": [course.layers, self.depths],
                "settings": stage.settings.model_dump(exclude={*NOT_IN_KEY, *ARCHITECTURE}),
                "rows": rows_digest(rows),
                "teachers": digest_of(
                    [[[teachers[t], t.types, t.agree] for t in row.teachers] for row in rows]
                ),
                "dtype": self.device.dtype,
            }
            for member in range(stage.settings.members):
                seed = f"{self.seed} {number} {member}"
                title = self.title + (f", stage {stage.name}" if len(course.stages) > 1 else "")
                title += f", member {member + 1}" if stage.settings.members > 1 else ""
                step = Step.of("train", **inputs, parents=parents, seed=seed)
                members.append(Lesson(title, stage.settings, rows, seed, step))
            parents = [lesson.step.key for lesson in members]
            stages.append(members)
        return stages

    @property
    def key(self) -> str:
        return digest_of([lesson.step.key for lesson in self.lessons[-1]])

    @property
    def is_done(self) -> bool:
        return all(lesson.step.is_done for stage in self.lessons for lesson in stage)

    def train(self) -> bool:
        """Do the lessons that are not stored. Returns whether all were."""
        reused = True
        for number, stage in enumerate(self.lessons):
            for lesson in stage:
                reused &= lesson.step.run(partial(self._learn, lesson, number))
        return reused

    def weights(self, stage: int = -1, head: int = 0) -> Weights:
        members = [Weights.read(lesson.step.folder / str(head)) for lesson in self.lessons[stage]]
        return members[0] if len(members) == 1 else average(members, [self.title] * len(members))

    def _learn(self, lesson: Lesson, number: int, folder: Path) -> None:
        settings, device = lesson.settings, self.device
        start = self.weights(number - 1) if number else self.course.start and self.course.start.weights
        rows = with_targets(lesson.rows, self.course.registry, device)
        with torch.random.fork_rng(devices=[]):
            seed_torch(self.first_weights)
            student = Student(self.base, self.course.layers, settings, device, start, self.depths)
            if student.advice.notice:
                say(student.advice.notice)
            lengths = [len(prompt_for(student.prompter, Draw(r, Asked(r.question))) or ()) for r in rows]
            _report_too_long(lengths, student.spec.prompt.window, lesson.title)
            steps = schedule(rows, settings, lesson.seed, lengths)
            draws = [draw for step in steps for draw in step]
            anchors = self._anchors(draws, settings, student.torso.causal)
            loop = Loop(
                student, settings, lesson.seed, student.fit_to_memory(max(lengths), settings.checkpointing)
            )
            record = loop.run(steps, anchors, folder, lesson.title)
        changes = {
            "start": self.first_weights,
            "ordinal_smoothing": settings.ordinal_smoothing,
            "questions": fixed_questions(rows),
            **{"temperatures": {}, "image_temperatures": {}},
        }
        for head in range(len(student.heads)):
            student.weights(head).with_spec(**changes).save(folder / str(head))
        counts = {
            **{"rows": len(rows), "steps": len(steps), "too_long": lengths.count(0)},
            "teacher_rows": sum(bool(row.teacher) for row in rows),
            "anchor_rows": len({id(draw.row) for draw in draws if id(draw) in anchors}),
            "parameters": student.frozen_parameters,
            "trained_parameters": sum(parameter.numel() for parameter in student.parameters.values()),
            **{"device": device.name, "dtype": student.device.dtype, "notice": student.advice.notice},
        }
        write_json(folder / RECORD, counts | record)

    def _anchors(self, draws: list[Draw], settings: Settings, causal: bool) -> dict[int, Floats]:
        wanted = [
            draw
            for draw in draws
            if (settings.kl_only_weight if draw.row.kl_only else settings.anchor_weight)
            and draw.row.question.type not in settings.anchor_skip
        ]
        if wanted and not causal:
            say(f"{self.base.name} is an encoder, with no answers of its own: it trains without the anchor")
            return {}
        answers = Frozen(self.base, self.device).anchors(wanted) if wanted else []
        return {id(draw): probs for draw, probs in zip(wanted, answers, strict=True) if probs is not None}

    @property
    def effort(self) -> dict[str, Any]:
        """What training took: the last stage's counts, with steps, tokens and time summed over all stages."""
        stages = [
            {"name": stage.name, **json.loads((lesson.step.folder / RECORD).read_bytes())}
            for stage, lessons in zip(self.course.stages, self.lessons, strict=True)
            for lesson in lessons
        ]
        totals = {key: sum(stage[key] for stage in stages) for key in ("steps", "tokens", "seconds")}
        last = {key: value for key, value in stages[-1].items() if key not in ("name", "losses")}
        counts = ("name", "rows", "steps", "teacher_rows", "anchor_rows")
        return {**last, **totals, "stages": [{key: stage[key] for key in counts} for stage in stages]}

    def calibrated(self, head: int = 0) -> tuple[Scorer, list[str]]:
        """The trained model with its temperatures, and any faults of the calibration rows."""
        scorer = Scorer(self.weights(head=head), f"{self.key} {head}", self.device, self.title)
        rows = self.splits.calibration
        fit = fit_temperatures(rows, scorer.logits(rows, "calibration"))
        scorer.weights = scorer.weights.with_spec(
            temperatures=fit.temperatures, image_temperatures=fit.image_temperatures
        )
        return scorer, fit.faults

    def package(self, scorer: Scorer, scores: dict[str, Any]) -> str:
        seen = seen_marks(row for stage in self.lessons for row in stage[0].rows)
        seen |= self.course.start.seen if self.course.start else set()
        record = {**self.course.describe(), "seed": self.seed, "run": self.key, "scores": scores}
        return package(scorer, record, seen)


def _report_too_long(lengths: list[int], window: int, title: str) -> None:
    if not any(lengths):
        raise InputError(f"{title}: no training row fits the context window of {window} tokens")
    if skipped := lengths.count(0):
        say(
            f"{title}: {skipped} of {len(lengths)} training rows exceed the context window of {window}, and are skipped"
        )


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
