"""`zoo eval` and `zoo metrics`: the metrics of a model on a dataset, or of saved predictions."""

import os
from pathlib import Path
from typing import cast

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, public
from zoo.data.datasets import dataset_files, evaluation_rows, read_dataset
from zoo.data.rows import Row
from zoo.data.splits import apart_from
from zoo.data.tables.frames import Data, as_source
from zoo.files import refuse_overwrite
from zoo.packages.loading import Package, find_model
from zoo.plugins import InputError
from zoo.progress import logger
from zoo.registry import read_registry
from zoo.results import EvaluateResult, Metrics
from zoo.scoring import metrics as scoring
from zoo.scoring.endpoint import KEY_VARIABLE, Endpoint, is_endpoint
from zoo.scoring.predictions import read_predictions, write_predictions
from zoo.scoring.remote import RemoteScorer


@public
def evaluate(
    model: StrPath,
    data: Data,
    *,
    rules: str = "v1.5-style",
    predictions: StrPath | None = None,
    include_trained: bool = False,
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
    runtime: str = "auto",
) -> EvaluateResult:
    """Measure a model on a dataset's test rows, or on all the rows of a table or file.

    Args:
        model: A registry name, a package, a Hub id, or the /v1/systemone URL of any system.
        data: A dataset's name, a path, or data in memory.
        rules: The rule set behind the benchmark scores: `v1.5-style`, `v1.5`, `v1.6` or `proxy`.
        predictions: A file in which to save each row's probabilities.
        include_trained: Whether to count the rows that the model was trained, calibrated or selected on.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`. By
            default, as the training table was read.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16`, `fp16` or, on a CPU, `int8`.
        runtime: `auto`, `torch`, `onnx`, `openvino`, or a plugin's runtime.
    """
    scoring.check_rules(rules)
    registry, source = read_registry(), as_source(data)
    columns = columns_among(locals())
    if predictions:
        refuse_overwrite(predictions, model, questions, *dataset_files(source, registry))
    found = None if is_endpoint(model) else find_model(model, registry)
    known = found.stored.spec.table if found else None
    splits = read_dataset(source, registry, columns, known)
    rows = [row for row in evaluation_rows(splits) if not row.kl_only]
    if found is None:
        if not rows:
            raise InputError(f"{source} has no labelled rows")
        key_env = KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None
        kept, answers = rows, RemoteScorer(Endpoint.parse(str(model), key_env=key_env)).predictions(rows)
    else:
        from zoo.scoring.scorer import Scorer

        kept = rows if include_trained else untrained_rows(rows, found, source)
        answers = Scorer.of(found, found.device(device, precision, runtime), runtime).predictions(kept)
    if predictions:
        write_predictions(Path(predictions), answers)
    is_known = found is not None and found.seen_rows.is_complete
    if not is_known:
        logger.warning(
            f"What {found.name if found else 'that system'} was trained on is not recorded on this machine, so it "
            "cannot be known whether these rows overlap with it; if they do, the scores flatter it."
        )
    overlap = len(rows) - len(kept) if is_known else None
    return cast(EvaluateResult, {**scoring.metrics(answers, rules), "overlap": overlap})


@public
def metrics(predictions: StrPath, *, rules: str = "v1.5-style") -> Metrics:
    """Measure saved predictions, with no model.

    Args:
        predictions: A file such as `evaluate` saves.
        rules: The rule set behind the benchmark scores: `v1.5-style`, `v1.5`, `v1.6` or `proxy`.
    """
    return cast(Metrics, scoring.metrics(read_predictions(Path(predictions)), rules))


def untrained_rows(rows: list[Row], model: Package, source: str) -> list[Row]:
    kept = apart_from(rows, model.seen)
    if not kept:
        raise InputError(
            f"{source} has no labelled rows besides those that {model.name} was trained on, "
            "or was calibrated or selected on"
        )
    if len(kept) < len(rows):
        logger.info(
            f"Left out {len(rows) - len(kept)} of {len(rows)} rows of {source}: they overlap with training rows, "
            "or with calibration or selection rows"
        )
    return kept
