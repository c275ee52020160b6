"""A text classifier with the interface of scikit-learn."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from zoo.bakeoff.cross_validation import CrossValidation
from zoo.data.arguments import StrPath, plain_argument
from zoo.data.content import check_content, plain_data
from zoo.data.rows import Row
from zoo.data.splits import SeenRows, Splits, make_splits, sample
from zoo.data.tables.cells import as_written, label_key, spelling
from zoo.data.tables.frames import TEXT_COLUMN, DataFrame, Frame
from zoo.data.tables.schema import Label, TableSchema
from zoo.hardware import choose_device
from zoo.inference.decider import Decider
from zoo.model.torsos import loading_once
from zoo.model.weights import Weights
from zoo.packages.model_store import give_name, scratch_folder
from zoo.plugins.errors import InputError, error_context
from zoo.plugins.questions import MAX_OPTIONS
from zoo.progress import progress
from zoo.registry import read_registry
from zoo.registry.datasets import Columns
from zoo.registry.schema import check_name
from zoo.scoring.agreement import CHECKED_ROWS
from zoo.scoring.scorer import calibrated, row_logits
from zoo.signals import orderly_sigterm
from zoo.store import discarding_steps
from zoo.training.distributed import refuse_launcher
from zoo.training.finalize import Finished, Fitted, HeldOut, finish, fit_on_logits, package
from zoo.training.preflight import check_readable
from zoo.training.run import Run
from zoo.training.temperatures import Scored, Temperatures
from zoo.training.train import plan_arm
from zoo.training.trust import DEFAULT_ACCURACY, check_accuracy

LABEL_COLUMN = "label"
"""The name of the question, unless the labels come in a Series that has a name."""

Texts = Iterable[str] | DataFrame


class Classifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of texts, which trains a pretrained model on all the rows that it is given.

    By default it trains once, and so has no held-out rows: its probabilities rank the classes, but are not
    calibrated. Give `folds` to calibrate them. Nothing is left in `ZOO_HOME` until you call `save`.

    Args:
        base: The pretrained model to start from: a registry name, a Hub id or a folder. By default, the first
            of the starter bake-off.
        recipe: How to train. The default is `classify`. `probe` is much quicker, and a little less accurate.
        layers: How many of the base's first layers to keep.
        set: Recipe keys to override, such as `{"lr": 1e-4}` or `{"balance": True}`.
        folds: With 2 or more, the probabilities are calibrated by cross-validation, at the cost of one more fit for
            each fold.
        accuracy: With `folds`, the accuracy that is wanted of answers which need no review.
        random_state: The seed of the first weights and of the order of the rows.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, `fp32`, `bf16` or `fp16`.

    Attributes:
        classes_: The labels, sorted, in the type that they came in.
        is_calibrated_: Whether the probabilities were calibrated on out-of-fold answers.
        feature_names_in_: The names of the text columns, if the texts came in a DataFrame.
        model_: The fitted model, as `load` would return it.
    """

    classes_: np.ndarray
    model_: Decider
    _package: tuple[Weights, Finished, dict[str, Any], SeenRows]

    def __init__(
        self,
        base: StrPath | None = None,
        *,
        recipe: str | None = None,
        layers: int | None = None,
        set: Mapping[str, Any] | None = None,
        folds: int = 0,
        accuracy: float = DEFAULT_ACCURACY,
        random_state: int | np.random.RandomState | None = 0,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        self.base, self.recipe, self.layers, self.set = base, recipe, layers, set
        self.folds, self.accuracy, self.random_state = folds, accuracy, random_state
        self.device, self.precision = device, precision

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array, tags.input_tags.two_d_array = True, True, False
        return tags

    def fit(self, X: Texts, y: Iterable[Any]) -> Self:
        """Train on texts and their labels.

        Args:
            X: A list, array or Series of texts; or a DataFrame, all of whose columns are read as text.
            y: One label for each text, of any type. Each distinct value is a class, and classes have no order.
        """
        refuse_launcher("zoo.Classifier")
        accuracy = check_accuracy(plain_data(self.accuracy))
        if not isinstance(self.folds, Integral) or (self.folds and self.folds < 2):
            raise InputError(f"`folds` is {self.folds!r}; give 2 or more, or 0 for no calibration")
        if y is None:
            raise InputError("Classifier requires y to be passed, but the target y is None")
        names, records = _records(X)
        classes, golds = _classes(y, len(records))
        columns = names or [TEXT_COLUMN]
        name = getattr(y, "name", None)
        name = name if isinstance(name, str) and name.strip() else LABEL_COLUMN
        schema = TableSchema(text=columns, labels={name: _label(name, classes)})
        rows = _rows(schema, records, golds)

        arm = {key: plain_argument(getattr(self, key), key) for key in ("recipe", "layers", "set")}
        registry = read_registry()
        base = registry.default_base if self.base is None else str(self.base)
        config, seed = plan_arm(
            registry, "texts", Columns(text=columns), base=base, seeds=[self._seed()], **arm
        )
        device = choose_device(self.device, self.precision)
        with orderly_sigterm(), loading_once(), scratch_folder() as scratch, discarding_steps(scratch):
            run = Run(config, make_splits({"train": rows}, ()), seed, device, "fit")
            run.data.check()
            check_readable(config, rows)
            held_out, fitted = self._calibration(run)
            run.train()
            scorer = run.trained()
            # Only the precision that it will answer in is checked; `calibrate` checks the others.
            finished = finish(scorer, held_out, fitted, accuracy, [device.dtype] if device.is_half else [])
            weights = scorer.weights.with_spec(**dict(finished.spec))
            self.model_ = Decider(weights, device, "classifier")
        self._package = weights, finished, {**run.record, "scores": {}}, run.seen
        self.classes_, self.is_calibrated_ = classes, bool(self.folds)
        vars(self).pop("feature_names_in_", None)
        if names and hasattr(X, "columns"):
            self.feature_names_in_ = np.array(names, object)
        return self

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _calibration(self, run: Run) -> tuple[HeldOut, Fitted]:
        """The rows that finalize the run's model, and its temperatures."""
        if not self.folds:  # the precision check reads no label, so training rows serve
            return HeldOut(selection=sample(run.splits.train, CHECKED_ROWS)), Fitted(Temperatures(), [])
        crossed = CrossValidation.of({"train": run.splits.train}, int(self.folds), SeenRows())

        def answer(number: int, splits: Splits) -> Sequence[Any]:
            fold = Run(run.config, splits, run.seed, run.device, f"fold {number + 1} of {self.folds}")
            fold.train()
            return fold.trained().logits(splits.selection, "held-out rows")

        out_of_fold = Scored(crossed.whole.selection, crossed.out_of_fold(answer))
        return HeldOut.of(crossed.whole), fit_on_logits(out_of_fold, out_of_fold)

    def predict_proba(self, X: Texts) -> np.ndarray:
        """Return each text's probabilities, as an array [texts, classes] in the order of `classes_`.

        Args:
            X: Texts, as for `fit`. A DataFrame's columns are found by name.
        """
        check_is_fitted(self)
        model, (names, records) = self.model_, _records(X)
        schema = model.spec.table
        assert schema
        if names and {*schema.text} <= {*names}:
            records = [[record[names.index(name)] for name in schema.text] for record in records]
        elif records and (len(records[0]) != len(schema.text) or (len(names) > 1 and hasattr(X, "columns"))):
            raise InputError(
                f"the classifier was fitted on the columns {schema.text}, and X has {names or 'one text in each row'}"
            )
        rows = _rows(schema, records, [0] * len(records))
        with progress("predicting", len(rows)) as advance:
            logits = row_logits(model, rows, advance, refusals=())
        probabilities = np.array(calibrated(model.spec, rows, logits, model.device.dtype))
        return probabilities.reshape(len(rows), len(self.classes_))

    def predict(self, X: Texts) -> np.ndarray:
        """Return each text's likeliest label.

        Args:
            X: Texts, as for `predict_proba`.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def save(self, name: str, *, replace: bool = False) -> str:
        """Keep the fitted model under a name, for `load`, `zoo decide` and `zoo serve`, and return `name@digest`.

        Args:
            name: The name to load it by.
            replace: Whether to take the name from the model that has it.
        """
        check_is_fitted(self)
        check_name(name)
        description = f"{self.model_.spec.base.name}, fitted as a scikit-learn classifier"
        return give_name(name, package(*self._package), replace, description)


def _records(X: Any) -> tuple[list[str], list[list[Any]]]:
    """The names of the columns, and each row's cells. A plain sequence of texts has no names."""
    if isinstance(X, str | bytes) or X is None:
        raise InputError("X holds one text for each row; put a single text in a list")
    if issparse(X) or (isinstance(X, np.ndarray) and X.dtype.kind in "fc" and X.size):
        raise InputError(
            "X holds numbers, and this classifier reads the texts themselves; leave out any vectorizer"
        )
    frame = Frame.of(X.reset_index(drop=True) if hasattr(X, "reset_index") else X)  # an index is no text
    records = [record for _, record, _ in frame.objects()]
    keys = list(dict.fromkeys(key for record in records for key in record))
    names = [] if frame.is_texts and keys == [TEXT_COLUMN] else [as_written(key) for key in keys]
    return names, [[record.get(key) for key in keys] for record in records]


def _classes(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted, and each row's index among them."""
    labels = column_or_1d(np.asarray(y, dtype=None if hasattr(y, "dtype") else object), warn=True)
    if len(labels) != rows:
        raise InputError(f"X has {rows:,} rows, and y has {len(labels):,} labels")
    values = labels.tolist()
    for place, value in enumerate(map(plain_data, values)):
        if value is None or value != value:
            raise InputError(f"y has no label at position {place}; leave out the rows that have none")
    if labels.dtype == object and not all(isinstance(value, str) for value in values):
        if any(isinstance(value, str | list | tuple | set) for value in values):
            kinds = " and ".join(sorted({type(value).__name__ for value in values}))
            raise InputError(f"y holds {kinds}; give each row one label, and all labels one type")
        labels = np.array(values)
    if labels.dtype.kind == "f":
        check_classification_targets(labels)
    classes, golds = np.unique(labels, return_inverse=True)
    if not 2 <= len(classes) <= MAX_OPTIONS:
        raise InputError(f"y has {len(classes):,} class(es), and a classifier takes from 2 to {MAX_OPTIONS}")
    return classes, golds


def _label(name: str, classes: np.ndarray) -> Label:
    """The question whose options are the classes, in order. Those that a table would read alike get a number."""
    values, taken = [], set[str]()
    for value in classes.tolist():
        stem = spelling(value) or "(blank)"
        spellings = (stem if number == 1 else f"{stem} ({number})" for number in count(1))
        values.append(next(text for text in spellings if label_key(text) not in taken))
        taken.add(label_key(values[-1]))
    words = " ".join(name.replace("_", " ").lower().split()).rstrip("?")
    if classes.dtype == bool:
        return Label(type="noul", instructions=f"{words.capitalize()}?", values=values)
    return Label(type="choice", instructions=f"What is the {words}?", values=values)


def _rows(schema: TableSchema, records: Sequence[Sequence[Any]], golds: Iterable[int]) -> list[Row]:
    ((name, label),) = schema.labels.items()
    rows = []
    for place, (cells, gold) in enumerate(zip(records, golds, strict=True)):
        with error_context(f"row {place}"):
            check_content(state := schema.state(cells))
        rows.append(Row(str(place), state, label.question, int(gold), name, schema=schema))
    return rows
