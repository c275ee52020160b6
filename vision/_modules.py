"""A graft's tower, as torch modules that can be exported."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zoo.vision._towers import Encoder


def unshuffle(patches: torch.Tensor, side: int, factor: int) -> torch.Tensor:
    """Turn [images, side², width] into [images, (side / factor)², factor² * width].

    Each square of patches is joined whole and row by row, whereas torch's `pixel_unshuffle` interleaves channels.
    """
    squares = patches.unflatten(1, (side // factor, factor, side // factor, factor))
    return squares.transpose(2, 3).flatten(3).flatten(1, 2)


class TowerModule(nn.Module):
    """A tower from pixels, [images, 3, size, size], to features, [images, tokens, width]."""

    def __init__(self, encoder: Encoder, model: nn.Module, side: int, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder, self.model, self.side = encoder, model, side
        self.kind, self.factor, self.has_text = options["tokens"], options["unshuffle"], options.get("words")

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.kind == "patches" and self.has_text:
            return self.outputs(pixels)
        patches, summary = self._run(pixels)
        if self.kind == "patches":
            return unshuffle(patches, self.side, self.factor)
        return summary if self.kind == "summary" else torch.cat([summary, self._quarters(patches)], dim=1)

    def outputs(self, pixels: torch.Tensor) -> torch.Tensor:
        """The summary, the four quarters, and then the patches, which a tower with a text side pools in squares."""
        patches, summary = self._run(pixels)
        parts = [summary, self._quarters(patches)]
        if not self.has_text:
            parts.append(patches)
        elif self.side % self.factor == 0:
            parts.append(
                self._pooled(unshuffle(patches, self.side, self.factor).unflatten(2, (self.factor**2, -1)))
            )
        return torch.cat(parts, dim=1)

    def _run(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, summary = self.encoder.run(self.model, pixels)
        return tokens[:, -(self.side**2) :], summary[:, None]

    def _quarters(self, patches: torch.Tensor) -> torch.Tensor:
        """The quarters row by row. A middle row or column of patches belongs to both halves."""
        grid, half = patches.unflatten(1, (self.side, self.side)), (self.side + 1) // 2
        halves = slice(None, half), slice(-half, None)
        quarters = [grid[:, rows, columns].flatten(1, 2) for rows in halves for columns in halves]
        return self._pooled(torch.stack(quarters, dim=1))

    def _pooled(self, groups: torch.Tensor) -> torch.Tensor:
        """From [images, groups, patches, width] to [images, groups, width]."""
        return self.encoder.pool(self.model, groups.flatten(0, 1)).unflatten(0, (-1, groups.shape[1]))


class Pooled(nn.Module):
    """A transformers text model from tokens, [phrases, length], to its pooled output, [phrases, width]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids).pooler_output
