"""`zoo calibrate`: a copy of a model, finalized on new rows. The old model stays as it is."""

import dataclasses
from typing import cast

import numpy as np

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, public
from zoo.data.datasets import read_dataset
from zoo.data.rows import Row, schema_of
from zoo.data.splits import SeenRows, apart_from, sample, seen_keys
from zoo.data.tables.frames import Data, as_source
from zoo.hardware import choose_device, refuse_int8
from zoo.model.spec import Spec
from zoo.packages.loading import find_model
from zoo.packages.model_store import give_name, reference
from zoo.plugins.errors import InputError, unknown
from zoo.plugins.specs import KINDS, Kind
from zoo.registry import Registry, read_registry
from zoo.registry.datasets import Columns
from zoo.registry.schema import check_name
from zoo.results import CalibrateResult, Metrics, PrecisionCheck, Trust
from zoo.scoring.metrics import metrics
from zoo.scoring.scorer import Scorer
from zoo.training.finalize import HeldOut, finalize, precision_results
from zoo.training.temperatures import in_first_half
from zoo.training.trust import check_accuracy

FIXES: dict[str, tuple[Kind, ...]] = {"all": KINDS, "a": ("choice", "score")}
FITTED_SPLITS = ("calibration", "selection", "train")
"""The splits of a dataset that temperatures may be fitted on, the best first. A file is all `train`."""


def rows_to_calibrate(
    data: str, columns: Columns | None, registry: Registry, spec: Spec, seen: SeenRows
) -> tuple[list[Row], list[Row], int]:
    """A dataset's rows for temperatures, its test rows, and how many of the former the model was trained on.

    The test rows only add to the evidence for thresholds, and stay fit for `zoo eval`.
    """
    splits = read_dataset(data, registry, columns, spec.table)
    labelled = {split: [row for row in rows if not row.kl_only] for split, rows in splits.items()}
    rows = next((labelled[split] for split in FITTED_SPLITS if labelled.get(split)), [])
    kept = apart_from(rows, seen.trained | seen_keys(labelled.get("test", [])))
    if not kept:
        aside = " Its test rows are never fitted on: give other rows." if "test" in splits else ""
        besides = "besides those that the model was trained on" if rows else "to calibrate on"
        raise InputError(f"{data} has no labelled rows {besides}.{aside}".removesuffix("."))
    return sample(kept, None), apart_from(labelled.get("test", []), seen.keys), len(rows) - len(kept)


@public
def calibrate(
    model: StrPath,
    data: Data,
    name: str | None = None,
    *,
    fix: str = "all",
    accuracy: float | None = None,
    replace: bool = False,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> CalibrateResult:
    """Refit a model's temperatures and review thresholds on new rows, as a new model.

    Temperatures are fitted on half of the rows, and checked on the other half.

    Args:
        model: A registry name, a package, a URL or a Hub id.
        data: Labelled rows that the model was not trained on: a dataset's name, a path, or data in memory.
        name: A name for the new model. Without one, it is known only by its digest.
        fix: `all`, or `a` to refit only choice and score questions.
        accuracy: The accuracy that is wanted of answers which need no review. By default, the model's.
        replace: Whether to take the name from the model that has it.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`. By
            default, as the training table was read.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    if fix.lower() not in FIXES:
        raise unknown("fix", fix, FIXES)
    if accuracy is not None:
        check_accuracy(accuracy)
    if name:
        check_name(name)
    refuse_int8(chosen := choose_device(device, precision))
    registry = read_registry()
    found = find_model(model, registry)
    old, seen = found.weights.spec, found.seen_rows
    source = as_source(data)
    columns = columns_among(locals())
    rows, test, overlap = rows_to_calibrate(source, columns, registry, old, seen)
    first = in_first_half(rows)
    if first.all():
        raise InputError(f"{source}: its rows form one cluster, so there is no second half to check on")
    fitted, checked = ([rows[index] for index in np.flatnonzero(half)] for half in (first, ~first))
    held_out = HeldOut(fitted, checked, test=test, threshold_splits=("calibration", "checking", "test"))
    weights = dataclasses.replace(found.weights, spec=old.asking(schema_of(rows)))
    scorer = Scorer(weights, found.digest, chosen, found.name)
    before = metrics(scorer.predictions(checked, "checking"))
    record = {**found.record, "run": None, "recalibrated_from": found.reference}
    new = finalize(scorer, held_out, record, seen, accuracy=accuracy, kinds=FIXES[fix.lower()])
    description = f"{found.name}, recalibrated"
    return {
        "candidate": give_name(name, new.digest, replace, description)
        if name
        else reference(found.name, new.digest),
        "fitted_rows": len(fitted),
        "checked_rows": len(checked),
        "overlap": overlap if seen.is_complete else None,
        "temperatures": new.spec.temperatures,
        "image_temperatures": new.spec.image_temperatures,
        "previous_temperatures": old.temperatures,
        "previous_image_temperatures": old.image_temperatures,
        "before": cast(Metrics, before),
        "after": cast(Metrics, new.scores["checking"]),
        "precisions": cast(dict[str, PrecisionCheck], precision_results(new.spec)),
        "trust": cast(Trust | None, new.trust),
        "faults": new.faults,
    }
