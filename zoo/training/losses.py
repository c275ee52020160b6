"""The loss of one step.

Each term is a weighted sum over rows. The weights are worked out for the whole step first, so the way in
which a step is divided into forward passes changes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch

from zoo.data.rows import Row
from zoo.model.answers import Floats
from zoo.registry.recipes import Settings


def label_target(row: Row, smoothing: float) -> Floats:
    """A soft label as it is; else the gold option, with a score's share moved to the levels beside it."""
    if row.target:
        return np.array(row.target)
    target = np.zeros(len(row.question.names))
    beside = [level for level in (row.gold - 1, row.gold + 1) if 0 <= level < len(target)]
    moved = smoothing if row.question.type == "score" and beside else 0.0
    target[beside] = moved / max(len(beside), 1)
    target[row.gold] = 1 - moved
    return target


@dataclass(frozen=True)
class Targets:
    """Three distributions for each row, padded with zeros, and the row's weight in each term."""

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
        picked = [getattr(self, field.name)[rows].to(logits.device) for field in fields(self)]
        label, anchor, teacher = (table[:, : logits.shape[1]] for table in picked[:3])
        label_weight, anchor_weight, teacher_weight = picked[3:]
        log_probs = logits.log_softmax(dim=1)

        def kl(target: torch.Tensor) -> torch.Tensor:
            return (target.xlogy(target) - target * log_probs).sum(dim=1)

        cross_entropy = -(label * log_probs).sum(dim=1)
        brier = (log_probs.exp() - label).square().sum(dim=1)
        labelled = label_weight @ (cross_entropy + brier_weight * brier)
        return labelled + anchor_weight @ kl(anchor) + teacher_weight @ kl(teacher)
