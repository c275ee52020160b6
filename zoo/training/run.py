"""A run: one `RunConfig` trained with one seed, as a chain of stored artifacts."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from zoo.data.rows import rows_digest, schema_of
from zoo.data.splits import SeenRows, Splits, apart_from, sample, seen_keys
from zoo.files import digest_of
from zoo.hardware import refuse_int8
from zoo.model.spec import VisionSpec
from zoo.model.weights import PROJECTOR, Weights
from zoo.plugins import Device
from zoo.plugins.manager import part_fingerprints
from zoo.plugins.tensors import Tensors, read_tensors
from zoo.registry.bases import Pinned
from zoo.registry.recipes import ARCHITECTURE
from zoo.scoring.metrics import metrics
from zoo.scoring.scorer import Scorer
from zoo.store import Artifact
from zoo.training.averaging import average
from zoo.training.config import RunConfig
from zoo.training.data import StageData
from zoo.training.job import RECORD, InitState, StageJob
from zoo.training.teaching import Source

TEXT_CHECK_ROWS = 1000
NOT_IN_KEY = {
    "data",
    "replay",
    "vision",
    "max_rows",
    "layers",
    "teacher",
    "teacher_types",
    "teacher_agree",
    "members",
}
"""Settings whose effect reaches a step's key through its rows, its depth or its teachers."""


class Run:
    """A run trains one model. With `depths`, it trains a head at each, and its artifacts hold a folder for each."""

    def __init__(
        self,
        config: RunConfig,
        splits: Splits,
        seed: int,
        device: Device,
        title: str,
        depths: Sequence[int] = (),
    ) -> None:
        refuse_int8(device)
        self.config, self.splits, self.seed, self.device = config, splits, seed, device
        self.title, self.depths = title, list(depths)
        self.data = StageData(config, splits)

    @cached_property
    def base(self) -> Pinned:
        return self.config.start.weights.spec.base if self.config.start else self.config.base.pinned

    @cached_property
    def first_weights(self) -> str:
        """A digest of what the first stage starts from."""
        if self.config.start:
            return self.config.start.digest
        settings = self.config.first_settings
        init_seed = self.seed if settings.init_seed is None else settings.init_seed
        return digest_of({**settings.model_dump(include=set(ARCHITECTURE)), "init_seed": init_seed})

    @cached_property
    def stage_jobs(self) -> list[list[StageJob]]:
        """For each stage, a job for each member of its soup."""
        config, stages = self.config, []
        parents = [self.first_weights]
        for number, stage in enumerate(config.stages):
            rows, members, vision = self.data.rows[number], [], self._vision(number)
            teachers = {
                t: Source(t.model, config.registry).identity for t in {t for r in rows for t in r.teachers}
            }
            inputs = {
                "base": self.base.identity,
                "layers": [config.layers, self.depths],
                "settings": stage.settings.model_dump(exclude=NOT_IN_KEY),
                "rows": rows_digest(rows),
                "teachers": digest_of(
                    [[[teachers[t], t.types, t.agree] for t in row.teachers] for row in rows]
                ),
                "dtype": self.device.dtype,
                "parts": part_fingerprints(**stage.settings.model_dump(include={"method", "layout", "head"})),
                "vision": vision and [vision.model_dump(), (vision.tower or self.base).identity],
            }
            for member in range(stage.settings.members):
                seed = f"{self.seed} {number} {member}"
                title = self.title + (f", stage {stage.name}" if len(config.stages) > 1 else "")
                title += f", member {member + 1}" if stage.settings.members > 1 else ""
                step = Artifact.of("train", **inputs, parents=parents, seed=seed)
                members.append(StageJob(title, stage.settings, rows, seed, step))
            parents = [stage_job.step.key for stage_job in members]
            stages.append(members)
        return stages

    @property
    def key(self) -> str:
        return digest_of([stage_job.step.key for stage_job in self.stage_jobs[-1]])

    @property
    def is_done(self) -> bool:
        return all(stage_job.step.is_done for stage in self.stage_jobs for stage_job in stage)

    def train(self) -> bool:
        """Train the stages that are not stored, and return whether all were."""
        reused = True
        for number, stage in enumerate(self.stage_jobs):
            for stage_job in stage:
                reused &= stage_job.step.run(partial(self._learn, stage_job, number))
        return reused

    def _learn(self, stage_job: StageJob, number: int, folder: Path) -> None:
        weights, projector = self.after(number - 1)
        fixed = (self.base, self.config.layers, self.depths, self._vision(number), self.first_weights)
        stage_job.learn(InitState(*fixed, weights, projector), self.device, self.config.registry, folder)

    def _vision(self, number: int) -> VisionSpec | None:
        """A graft joins at the first stage with images, so that earlier ones are shared with text arms."""
        vision = self.config.vision_spec
        if vision and vision.tower and not self.config.start_has_graft and number < self.first_image_stage:
            return None
        return vision

    @cached_property
    def first_image_stage(self) -> int:
        """The number of stages, if none has images."""
        has_images = [any(row.images for row in rows) for rows in self.data.rows]
        return [*has_images, True].index(True)

    def after(self, number: int, head: int = 0) -> tuple[Weights | None, Tensors | None]:
        """The weights and the projector once a stage is done; at -1, before the first."""
        if number < 0:
            weights = self.config.start.weights if self.config.start else None
        elif (stage_job := self.stage_jobs[number][0]).settings.objective == "caption":
            return self.after(number - 1)[0], read_tensors(stage_job.step.folder / PROJECTOR)
        else:
            members = [
                Weights.read(stage_job.step.folder / str(head)) for stage_job in self.stage_jobs[number]
            ]
            weights = members[0] if len(members) == 1 else average(members, [self.title] * len(members))
        return weights, weights.projector if weights else None

    def _scorer(self, number: int, head: int = 0, **changes: Any) -> Scorer | None:
        """The model after a stage, with `changes` to its spec. What its start knew of trust is void."""
        weights = self.after(number, head)[0]
        keys = [stage_job.step.key for stage_job in self.stage_jobs[number]]
        key = digest_of([keys, head]) if number >= 0 else self.first_weights
        unfitted = {"precisions": {}, "thresholds": {}, **changes}
        device = self.device
        if device.dtype == "fp16" and number >= 0:  # a base that fails in it was trained in fp32
            trained = json.loads((self.stage_jobs[number][0].step.folder / RECORD).read_bytes())
            device = replace(device, dtype=trained["dtype"])
        return Scorer(weights.with_spec(**unfitted), key, device, self.title) if weights else None

    def text_scores(self) -> dict[str, Any] | None:
        """Text metrics, with no temperature, before the first image stage and at the end: one can cost text skill."""
        last = len(self.stage_jobs) - 1
        if self.first_image_stage > last:
            return None
        before, after = (
            self._scorer(number, temperatures={}) for number in (self.first_image_stage - 1, last)
        )
        if not before or not after:
            return None
        spare = (row for rows in self.data.replay for row in rows)
        rows = [row for row in self.splits.test if not row.images]
        rows = rows or sample(
            apart_from([row for row in spare if not row.kl_only], self.seen.keys), TEXT_CHECK_ROWS
        )
        scores: dict[str, Any] = {"n": len(rows)}
        for when, scorer in (("before", before), ("after", after)) if rows else ():
            scores[when] = metrics(scorer.predictions(rows, f"text {when} images"))
            scorer.release()
        return scores

    @property
    def effort(self) -> dict[str, Any]:
        """What training took: the last stage's counts, with steps, tokens and time summed over all stages."""
        stages = [
            {"name": stage.name, **json.loads((stage_job.step.folder / RECORD).read_bytes())}
            for stage, stage_jobs in zip(self.config.stages, self.stage_jobs, strict=True)
            for stage_job in stage_jobs
        ]
        totals = {key: sum(stage[key] for stage in stages) for key in ("steps", "tokens", "seconds")}
        last = {key: value for key, value in stages[-1].items() if key not in ("name", "losses")}
        counts = ("name", "rows", "steps", "teacher_rows", "anchor_rows")
        return {**last, **totals, "stages": [{key: stage[key] for key in counts} for stage in stages]}

    def trained(self, head: int = 0) -> Scorer:
        """The trained model, ready for `finalize`."""
        schema = schema_of(self.splits.train)
        asked = {"questions": schema.questions} if schema else {}
        scorer = self._scorer(len(self.stage_jobs) - 1, head, table=schema, **asked)
        assert scorer, "a recipe never ends with a caption stage"
        return scorer

    @cached_property
    def seen(self) -> SeenRows:
        """The rows that the model was trained on, with those that shaped the model that it started from."""
        seen = SeenRows(seen_keys(row for rows in self.data.labelled for row in rows))
        return seen | self.config.start.seen_rows if self.config.start else seen

    @property
    def record(self) -> dict[str, Any]:
        """How the model was made, for its package."""
        return {**self.data.describe(), "seed": self.seed, "run": self.key}
