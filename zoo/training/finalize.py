"""Finalizing: the steps that turn trained weights and held-out rows into a package.

    fit       temperatures, and then the answers to the selection rows    -> Fitted
    finish    precision checks, test answers, thresholds, probes          -> Finished
    package   the files, and the record of the rows that the model saw    -> its digest

`finalize` takes all three. A bake-off takes them one by one, because it chooses its winner after `fit`, and
because its workers run the first two. Each takes the value of the one before, so none can be skipped. The values
hold no tensors, and can be pickled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from zoo.data.rows import Row
from zoo.data.splits import SeenRows, Splits, sample, seen_keys
from zoo.model.precision import most_exact
from zoo.model.spec import Spec
from zoo.model.weights import Weights
from zoo.packages.probes import PROBE_ROWS, Probes
from zoo.packages.writing import store_model
from zoo.plugins import InputError
from zoo.plugins.hooks import Dtype
from zoo.plugins.specs import KINDS, Kind
from zoo.scoring.agreement import CHECKED_ROWS, check_precisions, quick_precisions
from zoo.scoring.metrics import metrics
from zoo.scoring.predictions import Prediction, predictions_for
from zoo.scoring.scorer import Scorer, calibrated
from zoo.training.temperatures import MAX_CALIBRATION_ROWS, Scored, Temperatures, fit_temperatures
from zoo.training.trust import DEFAULT_ACCURACY, review_thresholds

BySplit = Mapping[str, list[Prediction]]


@dataclass(frozen=True)
class HeldOut:
    """The rows that finalize a model, by their use. The first three shape it, and so count as seen."""

    calibration: Sequence[Row] = ()
    """Temperatures are fitted on these."""
    checking: Sequence[Row] = ()
    """A new temperature must do no worse on these than the model's old one."""
    selection: Sequence[Row] = ()
    """These choose among models. Under cross-validation they are the training rows, answered out of fold."""
    test: Sequence[Row] = ()
    unseen: Sequence[Row] = ()
    threshold_splits: tuple[str, ...] = ("test",)
    """The names of the parts that thresholds are fitted on."""

    @classmethod
    def of(cls, splits: Splits) -> Self:
        """The rows of a run. With no test rows it is cross-validated, and thresholds come from out of fold."""
        calibration = sample(splits.calibration, MAX_CALIBRATION_ROWS)
        threshold_splits = ("test",) if splits.test else ("selection",)
        return cls(calibration, (), splits.selection, splits.test, splits.unseen, threshold_splits)

    @property
    def for_precision(self) -> Sequence[Row]:
        """The check reads no label, so training rows serve where none are held out."""
        return self.calibration or sample(self.selection, CHECKED_ROWS)


@dataclass(frozen=True)
class Fitted:
    """The result of `fit`."""

    temperatures: Temperatures
    faults: list[str]
    predictions: BySplit = field(default_factory=dict)

    def applied_to(self, spec: Spec) -> Spec:
        """The spec with these temperatures. Thresholds are void until they are fitted again."""
        text, images = dict(self.temperatures.text), dict(self.temperatures.images)
        return spec.model_copy(update={"temperatures": text, "image_temperatures": images, "thresholds": {}})


@dataclass(frozen=True)
class Finished:
    """The result of `finish`."""

    spec: Spec
    faults: list[str]
    predictions: BySplit
    trust: dict[str, Any] | None
    """What `fit_thresholds` found, or None if there were no rows."""
    probes: Probes
    tuned_on: frozenset[str]
    """The overlap keys of the held-out rows that shaped the model."""


def _temperatures_of(spec: Spec) -> Temperatures:
    return Temperatures(spec.temperatures, spec.image_temperatures)


def fit(scorer: Scorer, held_out: HeldOut, kinds: Sequence[Kind] = KINDS) -> Fitted:
    """Fit the temperatures of these `kinds`, and answer the selection rows. No test row is read."""
    spec = scorer.weights.spec
    calibration = Scored(held_out.calibration, scorer.logits(held_out.calibration, "calibration"))
    checking = Scored(held_out.checking, scorer.logits(held_out.checking, "checking"))
    temperatures, faults = fit_temperatures(calibration, _temperatures_of(spec), checking, kinds)
    if not held_out.selection:
        return Fitted(temperatures, faults)
    spec = Fitted(temperatures, faults).applied_to(spec)
    return Fitted(
        temperatures, faults, {"selection": scorer.predictions(held_out.selection, "selection", spec)}
    )


def fit_on_logits(calibration: Scored, selection: Scored) -> Fitted:
    """`fit`, for logits that no one scorer gives: those of several folds, or of one depth in a sweep."""
    temperatures, faults = fit_temperatures(calibration)
    answers = predictions_for(selection.rows, temperatures.probabilities(selection))
    return Fitted(temperatures, faults, {"selection": answers})


def as_loaded(scorer: Scorer, fitted: Fitted, rows: Sequence[Row]) -> Scorer:
    """The model in the precision that `zoo.load` will choose once it is packaged, so that it can be timed."""
    spec, device = fitted.applied_to(scorer.weights.spec), scorer.asked_device
    checks = check_precisions(
        scorer, spec, rows, [device.dtype] if device.is_automatic and device.is_half else []
    )
    scorer.release()
    return Scorer(scorer.weights.with_spec(precisions=checks), scorer.key, device, scorer.name)


def finish(
    scorer: Scorer,
    held_out: HeldOut,
    fitted: Fitted,
    accuracy: float | None = None,
    precisions: Sequence[Dtype] | None = None,
) -> Finished:
    """Check the precisions, answer the remaining rows as `zoo.load` would, and fit the review thresholds.

    By default `accuracy` is what the model was made for, and `precisions` are those that are quick on its device.
    """
    old, device = scorer.weights.spec, scorer.asked_device
    spec, accuracy = fitted.applied_to(old), accuracy or old.accuracy or DEFAULT_ACCURACY
    dtypes = quick_precisions(device) if precisions is None else precisions
    checks = {**old.precisions, **check_precisions(scorer, spec, held_out.for_precision, dtypes)}
    spec = spec.model_copy(update={"precisions": checks, "accuracy": accuracy})
    faults = list(fitted.faults)
    for half in ("bf16", "fp16"):
        if half in checks and not checks[half].passes(half):
            faults.append(
                f"The model will run in fp32 unless {half} is asked for: {checks[half].finding(half)}."
            )

    exact = most_exact(spec, device).dtype
    probes = Probes(
        exact, calibrated(spec, PROBE_ROWS, scorer.logits(PROBE_ROWS, "probes", exact, (InputError,)))
    )

    predictions = dict(fitted.predictions)
    for split in ("checking", "test", "unseen", *held_out.threshold_splits):
        if (rows := getattr(held_out, split)) and split not in predictions:
            predictions[split] = scorer.predictions(rows, split, spec)
    scorer.release()

    splits = [split for split in held_out.threshold_splits if split in predictions]
    rows = [row for split in splits for row in getattr(held_out, split)]
    answers = [answer for split in splits for answer in predictions[split]]
    trust, thresholds, disproved = (
        review_thresholds(spec, rows, answers, accuracy) if rows else (None, {}, set())
    )
    kept = _still_valid(old, spec)
    thresholds = {key: value for key, value in kept.items() if key not in disproved} | thresholds
    if lost := [
        key if key in old.questions else "another question" for key in old.thresholds if key not in thresholds
    ]:
        faults.append(
            f"Every answer to {', '.join(dict.fromkeys(lost))} now needs review: the old threshold no longer "
            f"holds, and these rows show no new one for an accuracy of {accuracy:g}."
        )
    tuned_on = seen_keys([*held_out.calibration, *held_out.checking, *held_out.selection])
    spec = spec.model_copy(update={"thresholds": thresholds})
    return Finished(spec, faults, predictions, trust, probes, frozenset(tuned_on))


def _still_valid(old: Spec, new: Spec) -> dict[str, float]:
    """The old thresholds of stored questions whose temperatures are unchanged, if no more accuracy is wanted."""
    if (new.accuracy or DEFAULT_ACCURACY) > (old.accuracy or DEFAULT_ACCURACY):
        return {}

    def is_unchanged(kind: Kind) -> bool:
        return all(old.temperature(kind, images) == new.temperature(kind, images) for images in (False, True))

    return {
        key: threshold
        for key, threshold in old.thresholds.items()
        if key != "*"
        and all(map(is_unchanged, [old.questions[key]["type"]] if key in old.questions else KINDS))
    }


def package(weights: Weights, finished: Finished, record: dict[str, Any], seen: SeenRows) -> str:
    """Store the finished model, and return its digest. `seen` holds the rows that shaped it before `fit`."""
    final = weights.with_spec(**{key: value for key, value in finished.spec if key not in ("base", "vision")})
    return store_model(final, record, finished.probes, seen | SeenRows(tuned=finished.tuned_on))


@dataclass(frozen=True)
class Finalized:
    """The result of `finalize`."""

    digest: str
    spec: Spec
    faults: list[str]
    scores: dict[str, dict[str, Any]]
    """The metrics of the checking, test and unseen rows."""
    trust: dict[str, Any] | None


def finalize(
    scorer: Scorer,
    held_out: HeldOut,
    record: dict[str, Any],
    seen: SeenRows,
    *,
    accuracy: float | None = None,
    kinds: Sequence[Kind] = KINDS,
) -> Finalized:
    """Fit, finish and package the scorer's model. `record` says how it was made, and gains its scores."""
    finished = finish(scorer, held_out, fit(scorer, held_out, kinds), accuracy)
    titles = {"checking": "checking half", "test": "test", "unseen": "unseen"}
    scores = {
        split: metrics(finished.predictions[split]) for split in titles if split in finished.predictions
    }
    record = {**record, "scores": {titles[split]: found for split, found in scores.items()}}
    digest = package(scorer.weights, finished, record, seen)
    return Finalized(digest, finished.spec, finished.faults, scores, finished.trust)


def precision_results(spec: Spec) -> dict[str, dict[str, Any]]:
    """A model's precision checks, as a command's result gives them."""
    return {
        dtype: {**check.model_dump(), "passed": check.passes(dtype), "finding": check.finding(dtype)}
        for dtype, check in spec.precisions.items()
    }
