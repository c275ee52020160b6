"""What can be scored with no model, to show whether the arms learned anything."""

from collections import Counter
from collections.abc import Sequence

from zoo.data.rows import Row
from zoo.scoring.predictions import Prediction, predictions_for


def _option_keys(row: Row) -> list[tuple[str, ...]]:
    """Levels are compared within a scale of one length; other options by name."""
    kind, names = row.question.type, row.question.names
    return [(row.family, kind, str(len(names)) if kind == "score" else "", name) for name in names]


def commonest_class(train: Sequence[Row], rows: Sequence[Row]) -> list[Prediction]:
    """Ignore the state: give each option the share of times that it was right in its family, when offered."""
    offered: Counter[tuple[str, ...]] = Counter()
    right: Counter[tuple[str, ...]] = Counter()
    for row in train:
        if not row.kl_only:
            keys = _option_keys(row)
            offered.update(keys)
            right[keys[row.gold]] += 1
    probs = []
    for row in rows:
        keys = _option_keys(row)
        rates = [(right[key] + 1) / (offered[key] + len(keys)) for key in keys]
        probs.append([rate / sum(rates) for rate in rates])
    return predictions_for(rows, probs)
