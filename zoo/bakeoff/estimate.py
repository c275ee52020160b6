"""The dry run: what a bake-off would train, for about how long, and in at most how much memory."""

from typing import Any, NamedTuple

import psutil

from zoo.bakeoff.baseline_cost import BaselineCost, baseline_cost
from zoo.bakeoff.cost import ArmCost, Count, Lengths, counts_of
from zoo.bakeoff.latency import MEMORY_SHARE
from zoo.bakeoff.plan import Plan
from zoo.data.datasets import planned_rows, read_parts
from zoo.data.splits import MAX_HELD_OUT_ROWS
from zoo.files import digest_of
from zoo.model.torsos import KEPT_MEMORY, without_weights
from zoo.packages.loading import Package
from zoo.plugins import Device
from zoo.plugins.manager import plugin
from zoo.plugins.redaction import redacted
from zoo.progress import duration
from zoo.registry.bases import NamedBase
from zoo.registry.recipes import Settings
from zoo.registry.schema import BaseEntry
from zoo.training.config import RunConfig, torso_shape
from zoo.training.preflight import try_reading
from zoo.training.run import Run
from zoo.training.stages import FROM_BASE, Stage

START_SECONDS = 7.0
"""To import the libraries, and at the end to write the report."""
LIBRARY_BYTES = 512 << 20
"""What libraries add to this process once they work: more imports, their kernels, and freed blocks that they keep."""
GPU_CONTEXT_BYTES = 1 << 30
BYTES_AN_ANSWER, BYTES_A_PROBABILITY = 1000, 48


class ArmTime(NamedTuple):
    """The seconds that an arm takes. The first two are for each of its runs; an existing model has one."""

    entering: float = 0.0
    """To train, and answer the selection rows."""
    testing: float = 0.0
    """What every run still costs once the winner is fixed."""
    once: float = 0.0
    """What its runs share: reading the rows, if its torso is frozen."""
    if_it_wins: float = 0.0
    """The baselines, and any last fit that only the winner gets."""
    timing: float = 0.0
    """To measure its latency, once all the arms are in."""


def _nominal_counts(plan: Plan) -> dict[str, Count]:
    """Return the sizes that the registry states, for rows that are not downloaded yet."""
    held_out = plan.entry.held_out_rows or MAX_HELD_OUT_ROWS
    splits = dict.fromkeys(["calibration", "selection", "test", *plan.parts])
    rows = {split: planned_rows(plan.parts.get(split, []), plan.registry) or held_out for split in splits}
    if "train" in plan.parts and not planned_rows(plan.parts["train"], plan.registry):
        local = read_parts({"train": plan.parts["train"]}, plan.registry, plan.entry.columns)
        rows["train"] = len(local["train"])
    return {split: Count(count, count) for split, count in rows.items()}


def _as_config(model: Package, plan: Plan) -> RunConfig:
    """Describe an existing model as a run with a frozen torso, which costs what answering does."""
    spec = model.weights.spec
    shape = torso_shape(without_weights(plugin(spec.base.plugin), spec.base.files(), spec.layers))
    base = NamedBase(spec.base.name, BaseEntry(source=spec.base.source, shape=shape))
    stage = Stage(
        model.name, Settings.model_validate({"method": "head", "layout": spec.prompt.layout}), FROM_BASE
    )
    return RunConfig(base, model.name, [stage], {}, plan.registry)


def _seeds_to_train(plan: Plan, name: str, device: Device) -> list[int]:
    config = plan.configs[name]
    if not (plan.is_local and config.base.is_pinned):
        return plan.seeds(name)
    fits = plan.cross_validation.folds if plan.cross_validation else [plan.splits]
    return [s for s in plan.seeds(name) if not all(Run(config, fit, s, device, name).is_done for fit in fits)]


class Estimate:
    """The sizes of a plan's rows, and the cost of each arm that runs here. Making one tokenises a sample."""

    def __init__(self, plan: Plan, device: Device) -> None:
        is_local, folds = plan.is_local, plan.cross_validation.folds if plan.cross_validation else []
        rows = (plan.splits.train or plan.splits.selection) if is_local else []
        self.counts = counts_of(plan.splits) if is_local else _nominal_counts(plan)
        self.folds = list(map(counts_of, folds))
        self.baselines = baseline_cost(plan) if is_local else BaselineCost(0, 0, 0)
        self.costs: dict[str, ArmCost] = {}
        self.readings: dict[str, dict[str, Any]] = {}
        """For each arm that trains, the preflight's summary."""
        self.times = dict.fromkeys(plan.arms, ArmTime())
        for name, arm in plan.arms.items():
            if isinstance(arm, RunConfig):
                found = None
                if is_local:
                    found, self.readings[name] = try_reading(arm, rows)
                self.costs[name] = ArmCost(arm, Lengths.of(rows, found, arm), device)
                self.times[name] = self._time_of_runs(self.costs[name])
            elif isinstance(arm, Package):
                config = _as_config(arm, plan)
                self.costs[name] = cost = ArmCost(config, Lengths.of(rows, None, config), device)
                entering = cost.scoring_seconds(self.counts, ["selection"])
                testing = cost.scoring_seconds(self.counts, ["test", "unseen"])
                self.times[name] = ArmTime(entering, testing, 0, self.baselines.seconds, cost.latency_seconds)

    def _time_of_runs(self, cost: ArmCost) -> ArmTime:
        counts = self.counts
        once, timing = cost.forward_seconds(counts["train"]) if cost.is_frozen else 0, cost.latency_seconds
        baselines = self.baselines.seconds + cost.embedding_seconds(self.baselines.embedded_texts)
        training, finishing = cost.training_seconds(counts["train"]), cost.finishing_seconds(counts)
        if not self.folds:
            entering = training + cost.scoring_seconds(counts, ["calibration", "selection"])
            return ArmTime(entering, finishing, once, baselines, timing)
        entering = sum(
            cost.training_seconds(fold["train"]) + cost.scoring_seconds(fold, ["selection"])
            for fold in self.folds
        )
        if counts.keys() & {"test", "unseen"}:  # then every run is trained again, and not only the winner
            return ArmTime(entering, training + finishing, once, baselines, timing)
        return ArmTime(entering, 0, once, baselines + training + finishing, timing)


def arm_times(plan: Plan, device: Device) -> dict[str, ArmTime]:
    """Return the seconds that each arm would take if nothing were stored. Another system's are 0."""
    return Estimate(plan, device).times


def dry_run(plan: Plan, device: Device) -> dict[str, Any]:
    """Check a bake-off, and estimate it for one worker. Nothing is trained or stored."""
    warnings, is_local, estimate = plan.warnings(), plan.is_local, Estimate(plan, device)
    counts, costs, baselines = estimate.counts, estimate.costs, estimate.baselines
    if not is_local:
        warnings.append(
            "Some data is not downloaded yet: its rows are unchecked, and their number is nominal."
        )
    for name, reading in estimate.readings.items():
        lead = f"Arm {name!r} would be refused: " if reading["refused"] else ""
        warnings += [lead + finding for finding in reading["findings"] if lead + finding not in warnings]

    arms: dict[str, Any] = {}
    for name, arm in plan.arms.items():
        if not isinstance(arm, RunConfig):
            arms[name] = {"candidate": arm.reference, "seeds": [], "to_train": [], "seconds": 0.0}
            continue
        cost, time, to_train = costs[name], estimate.times[name], _seeds_to_train(plan, name, device)
        arms[name] = {
            "base": arm.base.name,
            "layers": arm.layers,
            "recipe": arm.recipe,
            "overrides": redacted(arm.overrides),
            "reading": estimate.readings.get(name),
            "seeds": plan.seeds(name),
            "to_train": to_train,
            "rows": round(counts["train"].at_most(arm.stages[-1].settings.max_rows).rows),
            "steps": cost.steps(counts["train"]),
            "parameters": cost.parameters,
            "seconds_a_run": time.entering + time.testing,
            "weight_bytes": cost.weight_bytes,
            "seconds": (time.entering + time.testing) * len(to_train)
            + (time.once + time.timing) * bool(to_train),
        }
    seconds = sum(arm["seconds"] for arm in arms.values())
    if seconds or not plan.configs:
        existing = [time for name, time in estimate.times.items() if name not in plan.configs]
        seconds += START_SECONDS + max(time.if_it_wins for time in estimate.times.values())
        seconds += sum(time.entering + time.testing + time.timing for time in existing)
    if (limit := plan.entry.time_limit) and seconds > limit:
        warnings.append(f"All of this would take {duration(seconds)}, so arms and seeds will be dropped.")
        seconds = limit

    floor = GPU_CONTEXT_BYTES
    if not device.is_gpu:  # this process already holds the libraries and the rows
        answers = sum(count.rows for split, count in counts.items() if split != "train")
        options = max((cost.lengths.options for cost in costs.values()), default=0)
        runs = sum(max(1, len(arm["seeds"])) for arm in arms.values())
        floor = psutil.Process().memory_info().rss + LIBRARY_BYTES
        floor += int(runs * answers * (BYTES_AN_ANSWER + BYTES_A_PROBABILITY * options))
    # Bases stay loaded from run to run, in two precisions, and arms are timed together as far as they fit.
    sizes = {(cost.config.base.name, cost.config.layers): cost.parameters for cost in costs.values()}
    room = int(KEPT_MEMORY * device.memory)
    floor += min(6 * sum(size for size in sizes.values() if 2 * size <= room), room)
    together = min(sum(2 * cost.weight_bytes for cost in costs.values()), int(MEMORY_SHARE * device.memory))
    for name, cost in costs.items():
        arms[name]["memory_bytes"] = floor + cost.peak_bytes(counts.get("train", Count(0, 0)))
    afterwards = floor + together + (0 if device.is_gpu else baselines.memory_bytes)
    memory = max(afterwards, *(arm.get("memory_bytes", 0) for arm in arms.values()))
    if memory > device.memory:
        warnings.append(f"This may not fit in the {device.memory / 2**30:.0f} GB of {device.name}.")
    if is_local and any(row.images for row in plan.splits.train):
        warnings.append("The time does not include encoding each image, once for each tower.")
    if any(len(config.stages) > 1 or config.first_settings.anchor_weight for config in plan.configs.values()):
        warnings.append("Stages and anchors that runs share are counted for each run, though computed once.")
    if any(stage.settings.teacher for config in plan.configs.values() for stage in config.stages):
        warnings.append("The time does not include any labelling by a teacher.")
    return {
        "name": plan.name,
        "dry_run": True,
        "device": device.name,
        "dtype": device.dtype,
        "rule": {**plan.entry.rule.model_dump(), "incumbent": plan.incumbent},
        "rule_sha256": digest_of(plan.commitment) if is_local else None,
        "rows": {split: round(count.rows) for split, count in counts.items()},
        "folds": len(plan.cross_validation.folds) if plan.cross_validation else None,
        "overlap": plan.splits.overlap if is_local else {},
        "arms": arms,
        "estimated_seconds": seconds,
        "estimated_memory_bytes": memory,
        "warnings": warnings,
    }
