"""`zoo train`: one run, through the same steps as a bake-off's."""

from pathlib import Path
from typing import Any

from zoo.data.datasets import columns_given, read_parts
from zoo.data.splits import Splits, make_splits
from zoo.hardware import choose_device, free_memory
from zoo.packages.loading import check_name_for
from zoo.packages.shelf import give_name
from zoo.progress import use_plain_lines
from zoo.registry import Registry, read_registry
from zoo.registry.datasets import Columns
from zoo.registry.fields import validated
from zoo.registry.schema import Arm
from zoo.scoring.metrics import metrics
from zoo.signals import orderly_sigterm
from zoo.training.course import Course
from zoo.training.lesson import Briefing
from zoo.training.material import Material
from zoo.training.run import Run
from zoo.training.team import Team
from zoo.training.trust import DEFAULT_ACCURACY, check_accuracy, fit_thresholds, threshold_table


def plan_one(
    registry: Registry,
    data: str | Path | None,
    needed: tuple[str, ...],
    columns: Columns | None = None,
    /,
    **arm: Any,
) -> tuple[Course, Splits, int]:
    """Check one arm given as arguments, read its data, and split off the `needed` parts."""
    given = {key: value for key, value in arm.items() if value is not None}
    checked = validated(Arm, given, context=registry.context(Path()))
    course = Course.plan(
        str(checked.base),
        checked.recipe or "quick",
        checked.set,
        registry,
        checked.layers,
        data is not None,
        checked.vision,
    )
    parts = read_parts({"train": [str(data)] if data else course.data}, registry, columns)
    splits = make_splits(parts, needed, seen=course.start.seen if course.start else None)
    Material(course, splits).check()
    splits.report_overlap()
    return course, splits, (checked.seeds or [0])[0]


def train(
    base: str | Path,
    data: str | Path | None,
    name: str,
    *,
    recipe: str = "quick",
    vision: str | None = None,
    layers: int | None = None,
    seed: int = 0,
    set: dict[str, Any] | None = None,
    replace: bool = False,
    device: str | None = None,
    precision: str = "auto",
    accuracy: float = DEFAULT_ACCURACY,
    **columns: Any,
) -> dict[str, Any]:
    """Train, calibrate, test and package one model, and give it a name.

    For a table, `columns` are `text`, `label` and the other keys of `Columns`. Under torchrun or
    `accelerate launch`, every process must call this, and all get the result.
    """
    arm = {
        "base": str(base),
        "recipe": recipe,
        "vision": vision,
        "layers": layers,
        "seeds": [seed],
        "set": set,
    }
    team = Team.join(device)
    if not team.leads:
        return _follow(team)
    with orderly_sigterm(), team.leading():
        check_accuracy(accuracy)
        needed = ("calibration", "test")
        course, splits, seed = plan_one(read_registry(), data, needed, columns_given(**columns), **arm)
        run = Run(course, splits, seed, choose_device(team.device, precision), name)
        result = _finish(run, name, replace, accuracy)
    return team.tell(result)


def _follow(team: Team) -> dict[str, Any]:
    """Join in each lesson. Only the leader reads the data and writes results, and it reports its own errors."""
    use_plain_lines()
    while isinstance(message := team.tell(), Briefing):
        message.follow(choose_device(team.device), team)
        free_memory()
    if message is None:
        raise SystemExit
    return message


def _finish(run: Run, name: str, replace: bool, accuracy: float) -> dict[str, Any]:
    course, splits, seed = run.course, run.splits, run.seed
    check_name_for(name, run.key, course.registry, replace)
    reused = run.train()
    scorer, faults = run.calibrated()
    held_out = {"test": splits.test, "unseen": splits.unseen}
    answers = {split: scorer.predictions(rows, split) for split, rows in held_out.items() if rows}
    scores = {split: metrics(own) for split, own in answers.items()}
    trust = fit_thresholds(answers["test"], accuracy)
    scorer.weights = scorer.weights.with_spec(
        thresholds=threshold_table(trust, scorer.weights.spec.questions)
    )
    digest = run.package(scorer, scores)
    return {
        "name": name,
        "candidate": give_name(
            name, digest, replace, f"{course.base.name}, recipe {course.recipe}, seed {seed}"
        ),
        "seed": seed,
        "reused": reused,
        "training": run.effort,
        "overlap": splits.overlap,
        "temperatures": scorer.weights.spec.temperatures,
        "faults": faults,
        "image_temperatures": scorer.weights.spec.image_temperatures,
        "text": run.text_scores(),
        "trust": {**trust, "fitted_on": "test"},
        **scores,
    }
