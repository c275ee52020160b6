"""The depth sweep: one run with a head at every depth, to see how many layers are enough."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, public
from zoo.data.rows import Row
from zoo.data.tables.frames import Data
from zoo.files import atomic_write, home, write_json
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.model.torsos import loading_once
from zoo.model.weights import Weights
from zoo.plugins import InputError
from zoo.plugins.questions import Floats
from zoo.progress import progress
from zoo.registry import read_registry
from zoo.registry.schema import Rule
from zoo.results import Effort, Interval, SweepDepth, SweepResult
from zoo.scoring.metrics import metrics
from zoo.scoring.rule import ArmScores, Bootstrap
from zoo.scoring.scorer import row_logits
from zoo.scoring.timing import latencies
from zoo.training.config import spaced_depths
from zoo.training.distributed import refuse_launcher
from zoo.training.finalize import HeldOut, fit_on_logits
from zoo.training.run import Run
from zoo.training.sweep_plot import plot
from zoo.training.temperatures import Scored
from zoo.training.train import plan_one


@public
@loading_once()
def sweep(
    base: StrPath,
    data: Data | None,
    *,
    depths: Sequence[int] | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    recipe: str | None = None,
    vision: str | None = None,
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> SweepResult:
    """Train a head at several depths in one run, and recommend how many layers to keep.

    The recommended cut is the shallowest whose NLL on the selection rows is not clearly worse than the best one's.

    Args:
        base: The pretrained model to cut: a registry name, a Hub id or a folder.
        data: A dataset's name, a path, or data in memory. None means the recipe's own data.
        depths: The numbers of layers to try. By default, six that are evenly spaced.
        text: A table's text columns, which the model reads.
        label: Its label columns, each of which becomes a question.
        image, id, group, time: Its columns of images, of row ids, of values that mark related rows, and of dates.
        sheet, encoding: The sheet of a workbook, and the encoding of a text file.
        questions: A questions file to read the labels by.
        recipe, vision, seed, set: How to train, as for `train`.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    refuse_launcher("zoo sweep")
    arm = {"base": str(base), "recipe": recipe, "vision": vision, "seeds": [seed], "set": set}
    needed = ("calibration", "selection", "test")
    named = columns_among(locals())
    config, splits, seed = plan_one(
        read_registry(), data, needed, named, layers=max(depths) if depths else None, **arm
    )
    if config.start or len(config.stages) > 1 or config.first_settings.members > 1:
        raise InputError("a sweep needs a recipe of one stage and one member that starts from the base")
    depths = sorted({*(depths or spaced_depths(config.layers))})
    if depths[0] < 1:
        raise InputError("depths count from 1")
    run = Run(config, splits, seed, choose_device(device, precision), "sweep", depths)
    reused = run.train()
    cuts = {depth: weights for head, depth in enumerate(depths) if (weights := run.after(0, head)[0])}

    rows, calibration = splits.selection, HeldOut.of(splits).calibration
    answers, count = {}, len(calibration)
    for depth, logits in zip(depths, _logits_at_each_depth(run, cuts, [*calibration, *rows]), strict=True):
        fitted = fit_on_logits(Scored(calibration, logits[:count]), Scored(rows, logits[count:]))
        answers[str(depth)] = fitted.predictions["selection"]
    scores = {depth: metrics(found) for depth, found in answers.items()}
    best = min(scores, key=lambda depth: scores[depth]["nll"])
    bootstrap = Bootstrap({depth: [found] for depth, found in answers.items()}, Rule())
    scores_by_arm = {depth: ArmScores([found]) for depth, found in scores.items()}
    latency = latencies({str(depth): Decider(weights, run.device) for depth, weights in cuts.items()}, rows)
    table: list[SweepDepth] = [
        {
            "layers": int(depth),
            "accuracy": found["accuracy"],
            "nll": found["nll"],
            "ece": found["ece"],
            "latency_ms": latency[depth],
            "vs_best": cast(Interval, bootstrap.compare(scores_by_arm, depth, best, 1)),
        }
        for depth, found in scores.items()
    ]
    result: SweepResult = {
        "base": config.base.name,
        "depths": table,
        "best": int(best),
        "reused": reused,
        "training": cast(Effort, run.effort),
        "recommended": next(row["layers"] for row in table if (row["vs_best"]["low"] or 0) <= 0),
        "plot": str(home() / "reports" / f"sweep-{run.key[:8]}" / "sweep.svg"),
    }
    with atomic_write(Path(result["plot"])) as temporary:
        temporary.write_text(plot(dict(result)), encoding="utf-8")
    write_json(Path(result["plot"]).with_suffix(".json"), result)
    return result


def _logits_at_each_depth(run: Run, cuts: dict[int, Weights], rows: list[Row]) -> list[list[Floats | None]]:
    """One pass through the deepest cut serves them all."""
    decider = Decider.of_cuts(list(cuts.values()), run.device)
    with (
        decider.storing(path for row in rows for path in row.images),
        progress("sweep: scoring", len(rows)) as advance,
    ):
        found = row_logits(decider, rows, advance)
    return [[None if logits is None else logits[:, cut] for logits in found] for cut in range(len(cuts))]
