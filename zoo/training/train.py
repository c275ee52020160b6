"""`zoo train`: one run, through the same steps as a bake-off's."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, public
from zoo.data.datasets import files_by_split, read_parts
from zoo.data.rows import holds_table_rows
from zoo.data.splits import Splits, make_splits
from zoo.data.tables.folders import has_class_folders
from zoo.data.tables.frames import Data, as_source
from zoo.hardware import choose_device, free_memory
from zoo.model.torsos import loading_once
from zoo.packages.loading import check_name_for
from zoo.packages.model_store import give_name
from zoo.progress import logger, use_plain_lines
from zoo.registry import Registry, read_registry
from zoo.registry.datasets import Columns
from zoo.registry.fields import validated
from zoo.registry.schema import Arm
from zoo.results import Effort, Metrics, PrecisionCheck, TextScores, TrainResult, Trust
from zoo.scoring.metrics import beats_commonest
from zoo.signals import orderly_sigterm
from zoo.training.config import RunConfig
from zoo.training.data import StageData
from zoo.training.distributed import ProcessGroup
from zoo.training.finalize import HeldOut, finalize, precision_results
from zoo.training.job import SharedJob
from zoo.training.preflight import check_readable
from zoo.training.run import Run
from zoo.training.trust import DEFAULT_ACCURACY, check_accuracy

QUICK_KEYS = {"head_dim", "head_start", "init_seed", "shuffle_options", "reverse_levels"}


def default_recipe(
    data: Sequence[str], columns: Columns | None, overrides: dict[str, Any], registry: Registry
) -> str:
    """`classify` for a table, whose questions are fixed; else `quick`.

    Settings that describe another kind of model also mean `quick`: a start, another layout, or its parts' keys.
    """
    wants_lora = "method" not in overrides and any(key.startswith("lora_") for key in overrides)
    wants_pointer = overrides.keys().isdisjoint(("head", "layout")) and overrides.keys() & QUICK_KEYS
    if (
        "from" in overrides
        or wants_lora
        or wants_pointer
        or overrides.get("layout", "separate") != "separate"
    ):
        return "quick"
    return "classify" if data and (columns or all(_is_table(name, registry) for name in data)) else "quick"


def _is_table(name: str, registry: Registry) -> bool:
    """Whether a dataset is a table with no columns given: its entry, rows or folders of classes name them."""
    if entry := registry.datasets.get(name):
        return bool(entry.columns)
    if not (path := Path(name).expanduser()).is_dir():
        return holds_table_rows(path)
    train = files_by_split(path).get("train")
    return train[0].is_dir() if train else has_class_folders(path)


def plan_arm(
    registry: Registry, data: str | None, columns: Columns | None, /, **arm: Any
) -> tuple[RunConfig, int]:
    """Check one arm that is given as arguments, and return its plan and its seed."""
    given = {key: value for key, value in arm.items() if value is not None}
    checked = validated(Arm, given, context=registry.context(Path()))
    config = RunConfig.plan(
        str(checked.base),
        checked.recipe or default_recipe([data] if data else [], columns, checked.set, registry),
        checked.set,
        registry,
        checked.layers,
        data is not None,
        checked.vision,
    )
    return config, (checked.seeds or [0])[0]


def plan_one(
    registry: Registry,
    data: Data | None,
    needed: tuple[str, ...],
    columns: Columns | None = None,
    /,
    **arm: Any,
) -> tuple[RunConfig, Splits, int]:
    """Check one arm, read its data, and split off the `needed` parts."""
    source = None if data is None else as_source(data)
    config, seed = plan_arm(registry, source, columns, **arm)
    parts = read_parts({"train": [source] if source else config.data}, registry, columns)
    splits = make_splits(parts, needed, seen=config.start.seen_rows if config.start else None)
    StageData(config, splits).check()
    check_readable(config, splits.train)
    splits.report_overlap()
    return config, splits, seed


@public
def train(
    base: StrPath,
    data: Data | None,
    name: str,
    *,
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
    layers: int | None = None,
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    accuracy: float = DEFAULT_ACCURACY,
    replace: bool = False,
    device: str | None = None,
    precision: str = "auto",
) -> TrainResult:
    """Train, calibrate, test and package one model, and give it a name.

    A tenth of the rows is held out to calibrate and another to test, unless the data has such splits. Under torchrun
    or `accelerate launch`, every process must call this, and all get the result.

    Args:
        base: The pretrained model to start from: a registry name, a Hub id or a folder.
        data: A dataset's name, a path, or data in memory. None means the recipe's own data.
        name: The name to load the new model by.
        text: A table's text columns, which the model reads.
        label: Its label columns, each of which becomes a question.
        image, id, group, time: Its columns of images, of row ids, of values that mark related rows, and of dates.
        sheet, encoding: The sheet of a workbook, and the encoding of a text file.
        questions: A questions file to read the labels by.
        recipe: How to train. By default, `classify` for a table, and else `quick`.
        vision: The vision adapter. By default, the base's own.
        layers: How many of the base's first layers to keep.
        seed: The seed of the first weights and of the order of the rows.
        set: Recipe keys to override, such as `{"lr": 1e-4}`.
        accuracy: The accuracy that is wanted of answers which need no review.
        replace: Whether to take the name from the model that has it.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    arm = {
        "base": str(base),
        "recipe": recipe,
        "vision": vision,
        "layers": layers,
        "seeds": [seed],
        "set": set,
    }
    process_group = ProcessGroup.join(device)
    if not process_group.is_main_process:
        return _follow(process_group)
    with orderly_sigterm(), loading_once(), process_group.leading():
        check_accuracy(accuracy)
        needed = ("calibration", "test")
        columns = columns_among(locals())
        config, splits, seed = plan_one(read_registry(), data, needed, columns, **arm)
        if splits.selection:
            logger.info(
                f"The {len(splits.selection):,} selection rows are not used: they choose among the arms of a "
                "`zoo bakeoff`, and this is one run"
            )
        run = Run(config, splits, seed, choose_device(process_group.device, precision), name)
        result = _finish(run, name, replace, accuracy)
    return process_group.broadcast(result)


def _follow(process_group: ProcessGroup) -> TrainResult:
    """Join in each stage. Only the main process reads the data and writes results, and it reports its own errors."""
    use_plain_lines()
    while isinstance(message := process_group.broadcast(), SharedJob):
        message.follow(choose_device(process_group.device), process_group)
        free_memory()
    if message is None:
        raise SystemExit
    return message


def _finish(run: Run, name: str, replace: bool, accuracy: float) -> TrainResult:
    config, splits, seed = run.config, run.splits, run.seed
    check_name_for(name, run.key, config.registry, replace)
    reused = run.train()
    held_out = dataclasses.replace(HeldOut.of(splits), selection=())  # one run has no rival to be chosen from
    made = finalize(run.trained(), held_out, run.record, run.seen, accuracy=accuracy)
    description = f"{config.base.name}, recipe {config.recipe}, seed {seed}"
    result: TrainResult = {
        "name": name,
        "candidate": give_name(name, made.digest, replace, description),
        "recommended": beats_commonest(made.scores["test"]),
        "seed": seed,
        "reused": reused,
        "training": cast(Effort, run.effort),
        "overlap": splits.overlap,
        "temperatures": made.spec.temperatures,
        "faults": made.faults,
        "image_temperatures": made.spec.image_temperatures,
        "precisions": cast(dict[str, PrecisionCheck], precision_results(made.spec)),
        "text": cast(TextScores | None, run.text_scores()),
        "trust": cast(Trust, {**(made.trust or {}), "fitted_on": "test"}),
        "test": cast(Metrics, made.scores["test"]),
    }
    if "unseen" in made.scores:
        result["unseen"] = cast(Metrics, made.scores["unseen"])
    return result
