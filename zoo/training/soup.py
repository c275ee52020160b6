"""`zoo soup`: a new model whose weights are the mean of several models'. The members stay as they are."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import cast, get_args

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, public
from zoo.data.tables.frames import Data, as_source
from zoo.files import digest_of
from zoo.hardware import choose_device, refuse_int8
from zoo.inference.decider import Decider
from zoo.model.merge import merged
from zoo.model.precision import most_exact
from zoo.model.weights import Weights
from zoo.packages.loading import check_name_for, find_model
from zoo.packages.model_store import give_name, scratch_folder
from zoo.packages.probes import Probes, replay_probes
from zoo.plugins import Device
from zoo.plugins.errors import CheckError, InputError, unknown
from zoo.registry import read_registry
from zoo.results import PrecisionCheck, SoupResult, Trust
from zoo.scoring.scorer import Scorer
from zoo.training.averaging import HeadChoice, average
from zoo.training.calibrate import rows_to_calibrate
from zoo.training.finalize import HeldOut, finalize, precision_results
from zoo.training.trust import check_accuracy


def _merged_faithfully(weights: Weights, folder: Path, device: Device) -> Weights:
    """The model merged into a copy of its base. That fails if the base's layers share their stored weights."""
    dense = merged(weights, folder)
    with scratch_folder() as probes:
        Probes.of(weights, device).write(probes)
        copy = Decider(dense, most_exact(weights.spec, device))
        try:
            replay_probes(probes, copy, may_be_empty=True)
        except CheckError as error:
            raise CheckError(
                f"merging into {weights.spec.base.name} changes the soup's answers; leave out --dense"
            ) from error
    return dense


@public
def soup(
    models: Sequence[StrPath],
    name: str,
    *,
    head: HeadChoice = "auto",
    dense: bool = False,
    data: Data | None = None,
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
) -> SoupResult:
    """Average the weights of several models into one model.

    Args:
        models: Two or more models on one base.
        name: The name to load the new model by.
        head: `average`, `stack`, or `auto`, which averages the heads if they grew from the same first weights.
        dense: Whether to merge the update into a copy of the base.
        data: Rows to calibrate on: a dataset's name, a path, or data in memory. Without them the temperatures are 1,
            and every answer needs review.
        accuracy: The accuracy that is wanted of answers which need no review. By default, the members' highest.
        replace: Whether to take the name from the model that has it.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`. By
            default, as the training table was read.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    if head not in get_args(HeadChoice):
        raise unknown("head", head, get_args(HeadChoice))
    if accuracy is not None:
        check_accuracy(accuracy)
    source = None if data is None else as_source(data)
    named = columns_among(locals())
    if named and not source:
        raise InputError(f"`{min(named.dump())}` applies to a table, and no --data is given")
    refuse_int8(chosen := choose_device(device, precision))
    registry = read_registry()
    members = [
        find_model(model, registry) for model in ([models] if isinstance(models, str | Path) else models)
    ]
    weights = average([member.weights for member in members], [member.name for member in members], head)
    wanted = max(member.weights.spec.accuracy or 0 for member in members) or None
    weights = weights.with_spec(precisions={}, accuracy=wanted)
    rank, is_stacked = weights.architecture.get("lora_rank"), weights.spec.start is None
    seen = reduce(or_, (member.seen_rows for member in members))
    key = digest_of([[member.digest for member in members], head, dense])
    check_name_for(name, key, registry, replace)
    rows, test, _ = rows_to_calibrate(source, named, registry, weights.spec, seen) if source else ([], [], 0)
    held_out = HeldOut(rows, test=test, threshold_splits=("calibration", "test"))
    record = {"soup": [{"model": member.reference, **member.record} for member in members], "run": key}
    with scratch_folder() as scratch:
        weights = _merged_faithfully(weights, scratch, chosen) if dense else weights
        made = finalize(Scorer(weights, key, chosen, name), held_out, record, seen, accuracy=accuracy)
    description = f"a soup of {', '.join(member.name for member in members)}"
    return {
        "candidate": give_name(name, made.digest, replace, description),
        "members": [member.reference for member in members],
        "rank": rank,
        "dense": dense,
        "head": "stack" if is_stacked else "average",
        "temperatures": made.spec.temperatures,
        "precisions": cast(dict[str, PrecisionCheck], precision_results(made.spec)),
        "trust": cast(Trust | None, made.trust),
        "faults": made.faults,
    }
