"""The graft: any frozen tower, as its summary, its quarters or its patches, and a projector into the torso's tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from zoo.plugins import Base, Eyes, Features, Frame, InputError, Torso, Tower, hookimpl
from zoo.plugins.errors import unknown
from zoo.plugins.vision import TextSide, pixels
from zoo.vision._towers import ENCODERS, TOKENIZER, EncoderText

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from PIL.Image import Image

    from zoo.vision._matching import Embed, Read
    from zoo.vision._modules import TowerModule

RIDGE = 0.3
FIT_TOKENS = 6
HIDDEN_NORM = 4.0


class Options(BaseModel):
    """The options of a graft. Those left out come from the tower's own files."""

    model_config = ConfigDict(defer_build=True)

    library: Literal["transformers", "timm", "open_clip"] = "transformers"
    layers: PositiveInt | None = None
    tokens: Literal["patches", "quarters", "summary"] = "patches"
    """`summary` gives one token an image, the tower's own pooled output. `quarters` adds one for each quarter."""
    words: bool | None = None
    """Whether the tower's text side matches a question's words with the image. Unset, if it has one."""
    unshuffle: PositiveInt | None = None
    size: PositiveInt | None = None
    patch: PositiveInt | None = None
    width: PositiveInt | None = None
    mean: Annotated[list[float], Field(min_length=3, max_length=3)] | None = None
    std: Annotated[list[PositiveFloat], Field(min_length=3, max_length=3)] | None = None
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic"] | None = None


class GraftedTower(Tower):
    view_options = ("tokens",)

    def __init__(self, base: Base) -> None:
        super().__init__(base)
        self.encoder = ENCODERS[base.options["library"]](base)
        self._module: Any = None

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options, filled in. A package's are complete already, and so gain no `words` that it never had."""
        options = self.base.options
        if not all(key in options for key in ("size", "patch", "width", "mean", "std", "resample")):
            options = {**self.encoder.describe(), **options}
            if "words" not in options and "layers" not in options and self.encoder.has_text:
                options["words"] = True
        if options.get("words") and ("layers" in options or not self.encoder.has_text):
            raise InputError(
                f"{self.base.source} has no text side to match words with: that takes a whole SigLIP "
                f"checkpoint with its {TOKENIZER}, and no `layers`"
            )
        side = options["size"] // options["patch"]
        options = {"unshuffle": 1 if side % 2 else 2, **options}
        if options["tokens"] == "patches" and side % options["unshuffle"]:
            raise InputError(
                f"{self.base.source} gives {side} by {side} patches, which do not divide into squares of "
                f"{options['unshuffle']}; set the option `unshuffle`"
            )
        return options

    @property
    def side(self) -> int:
        return self.options["size"] // self.options["patch"]

    @cached_property
    def text(self) -> TextSide | None:
        return EncoderText(self.encoder) if self.options.get("words") else None

    @property
    def grids(self) -> tuple[int, ...]:
        """The side of each grid of tokens that an image takes, in their order."""
        finest = self.side // self.options["unshuffle"]
        patches = (1, 2, finest) if self.text else (finest,)
        return {"summary": (1,), "quarters": (1, 2), "patches": patches}[self.options["tokens"]]

    @property
    def tokens(self) -> int:
        return sum(side**2 for side in self.grids)

    @property
    def is_unshuffled(self) -> bool:
        """Whether a token is a square of patches side by side. Any other is as wide as one patch."""
        return self.options["tokens"] == "patches" and not self.text

    @property
    def frame(self) -> Frame:
        return Frame(before_text="<image>", after_text="</image>")

    def pixels(self, images: Sequence[Image]) -> NDArray[np.float32]:
        return pixels(images, self.options)

    def module(self, dtype: torch.dtype) -> TowerModule:
        """Load the module from pixels, [images, 3, size, size], to features, [images, tokens, width]."""
        from zoo.vision._modules import TowerModule

        return TowerModule(self.encoder, self.encoder.load(dtype), self.side, self.options)

    def _run(self, method: str, images: Sequence[Image], device: str, dtype: torch.dtype) -> list[Features]:
        import torch

        from zoo.plugins.linears import quickened

        prepared = torch.from_numpy(self.pixels(images)).to(device, dtype)
        if self._module is None:
            module = self.module(dtype).to(device)
            self._module = quickened(module, module.outputs, prepared[:1])
        # A CPU rounds a summary differently in a batch, and gains nothing from one.
        batches = prepared.split(1 if device == "cpu" else len(images))
        return [Features(values) for batch in batches for values in getattr(self._module, method)(batch)]

    def features(self, images: Sequence[Image], device: str, dtype: torch.dtype) -> list[Features]:
        return self._run("forward", images, device, dtype)

    def outputs(self, images: Sequence[Image], device: str, dtype: torch.dtype) -> list[Features]:
        return self._run("outputs", images, device, dtype)

    def view(self, outputs: Features) -> Features:
        from zoo.vision._modules import unshuffle

        if self.is_unshuffled:
            patches = outputs.values[None, -(self.side**2) :]
            return Features(unshuffle(patches, self.side, self.options["unshuffle"])[0])
        return Features(outputs.values[: self.tokens])


class Graft(Eyes):
    tower: GraftedTower

    @property
    def options(self) -> dict[str, Any]:
        return self.tower.options

    def projector(self, torso: Torso) -> torch.nn.Module:
        from collections import OrderedDict

        from torch import nn

        inputs = self.options["width"] * (self.options["unshuffle"] ** 2 if self.tower.is_unshuffled else 1)
        width = torso.model.get_input_embeddings().embedding_dim
        if self.tower.text:
            from zoo.vision._matching import MatchingProjector

            return MatchingProjector(inputs, width, self.tower.grids)
        return nn.Sequential(
            OrderedDict(mlp=nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width)))
        )

    def align(self, projector: Any, phrases: Sequence[str], read: Read, embed: Embed) -> None:
        projector.align(phrases, read, embed)

    def refine(
        self, projector: Any, images: Sequence[Features], words: torch.Tensor, shown: torch.Tensor
    ) -> None:
        import torch

        summaries = torch.stack([image.values[0].float() for image in images])
        projector.refine(*(tensor.to(projector.fit.device) for tensor in (summaries, words, shown)))

    def start(self, projector: Any, examples: Iterable[tuple[Features, torch.Tensor]]) -> None:
        """Solve a ridge regression from features to word embeddings, and write it into the MLP.

        GELU(x) - GELU(-x) is x, so half the hidden units carry the map's main directions and half their negation.
        """
        import torch

        if self.tower.text:
            summaries, words = zip(
                *((image.values[0].float(), words) for image, words in examples), strict=True
            )
            projector.ground(*(torch.stack(part).to(projector.fit.device) for part in (summaries, words)))
            return
        pairs = [
            (image.values[:: max(1, len(image.values) // FIT_TOKENS)].float(), words)
            for image, words in examples
        ]
        inputs = torch.cat([values for values, _ in pairs])
        targets = torch.cat([words.expand(len(values), -1) for values, words in pairs])
        mean, spread, centre = inputs.mean(dim=0), inputs.std(dim=0) + 1e-6, targets.mean(dim=0)
        inputs, targets = (inputs - mean) / spread, targets - centre
        solved = torch.linalg.solve(
            inputs.T @ inputs + RIDGE * len(inputs) * torch.eye(len(mean)), inputs.T @ targets
        )
        fitted = inputs @ solved
        first, _, last = projector.mlp
        half = first.out_features // 2
        directions = torch.linalg.eigh(fitted.T @ fitted).eigenvectors[:, -half:]
        scale = fitted.norm(dim=1).mean().clamp(min=1e-9)
        into = (solved @ directions).T / spread * (HIDDEN_NORM / scale)
        out_of = directions * (targets.norm(dim=1).mean() / HIDDEN_NORM)  # as long as the words' embeddings
        first.weight[: 2 * half] = torch.cat([into, -into])
        first.bias[: 2 * half] = torch.cat([-into @ mean, into @ mean])
        last.weight.zero_()[:, : 2 * half] = torch.cat([out_of, -out_of], dim=1)
        last.bias.copy_(centre)


@hookimpl
def zoo_options(options: dict[str, Any]) -> dict[str, Any]:
    for key in options.keys() - Options.model_fields.keys():
        raise unknown("option", key, Options.model_fields)
    return Options(**options).model_dump(exclude_none=True)


@hookimpl
def zoo_eyes(tower: Base | None) -> Eyes:
    if tower is None:
        raise InputError("a graft needs a `source`: the tower's Hub id or folder")
    return Graft(GraftedTower(tower))
