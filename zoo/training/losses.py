"""The loss of one step.

Each term is a weighted sum over rows. The weights are worked out for the whole step first, so the way in
which a step is divided into forward passes changes nothing.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from zoo.data.rows import Row
from zoo.plugins.questions import Floats
from zoo.plugins.tensors import to_device
from zoo.registry.recipes import Settings


def label_target(row: Row, smoothing: float) -> Floats:
    """The distribution that a row is trained toward: its soft label, or else its type's target for the gold option."""
    return np.array(row.target) if row.target else row.question.kind.target(row.question, row.gold, smoothing)


def balanced(rows: Sequence[Row]) -> list[Row]:
    """The rows, weighted so that each class of a question counts alike, and each question as much as before."""
    classes = [(row.question.key, row.question.names[row.gold]) for row in rows]
    sizes, totals = Counter(classes), Counter(key for key, _ in classes)
    present = Counter(key for key, _ in sizes)
    return [
        replace(row, weight=row.weight * totals[key] / present[key] / sizes[key, name])
        for row, (key, name) in zip(rows, classes, strict=True)
    ]


@dataclass(frozen=True)
class Targets:
    """A step's targets: three distributions [rows, most options], padded with zeros, and their weights [rows]."""

    label: torch.Tensor
    anchor: torch.Tensor
    teacher: torch.Tensor
    label_weight: torch.Tensor
    anchor_weight: torch.Tensor
    teacher_weight: torch.Tensor

    @classmethod
    def of(cls, rows: Sequence[Row], anchors: Sequence[Floats | None], settings: Settings) -> Self:
        width = max(len(row.question.names) for row in rows)

        def padded(distributions: Sequence[Sequence[float] | Floats | None]) -> torch.Tensor:
            table = np.zeros((len(rows), width), np.float32)
            for line, values in zip(table, distributions, strict=True):
                if values is not None:
                    line[: len(values)] = values
            return torch.from_numpy(table)

        anchor, teacher = padded(anchors), padded([row.teacher for row in rows])
        anchored, taught = anchor.any(dim=1).float(), teacher.any(dim=1).float()
        weights = torch.tensor([0.0 if row.kl_only else row.weight for row in rows])
        pull = torch.tensor([settings.kl_only_weight if r.kl_only else settings.anchor_weight for r in rows])
        label = padded([label_target(row, settings.ordinal_smoothing) for row in rows])

        def mean_over(counts: torch.Tensor) -> float:
            return len(rows) if settings.loss_mean == "row" else float(counts.sum()) or 1.0

        return cls(
            label=label.lerp(teacher, settings.teacher_mix * taught[:, None]),
            anchor=anchor,
            teacher=teacher,
            label_weight=weights / mean_over(weights),
            anchor_weight=pull * anchored / mean_over(anchored),
            teacher_weight=settings.teacher_weight * taught / mean_over(taught),
        )

    def loss(self, rows: list[int], logits: torch.Tensor, brier_weight: float) -> torch.Tensor:
        """The part of the step's loss that comes from these rows, given their logits."""
        picked = [to_device(getattr(self, field.name)[rows], logits.device) for field in fields(self)]
        label, anchor, teacher = (table[:, : logits.shape[1]] for table in picked[:3])
        label_weight, anchor_weight, teacher_weight = picked[3:]
        log_probs = logits.log_softmax(dim=1)

        def kl(target: torch.Tensor) -> torch.Tensor:
            return (target.xlogy(target) - target * log_probs).sum(dim=1)

        cross_entropy = -(label * log_probs).sum(dim=1)
        brier = (log_probs.exp() - label).square().sum(dim=1)
        labelled = label_weight @ (cross_entropy + brier_weight * brier)
        return labelled + anchor_weight @ kl(anchor) + teacher_weight @ kl(teacher)
