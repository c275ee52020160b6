"""The contract for images: a frozen tower, and the adapter that joins it to a torso."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from zoo.plugins.checkpoint import Base, read_config
from zoo.plugins.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from PIL.Image import Image

    from zoo.plugins.torso import Torso


@dataclass(frozen=True)
class Features:
    """The features of one image."""

    values: torch.Tensor
    """[tokens, width]: a row for each token that the image takes in a prompt."""
    grid: tuple[int, int] | None = None
    """Its height and width in tokens, for a torso that gives images positions in two dimensions."""

    def as_array(self) -> NDArray[np.float32]:
        """The values in numpy. Those of an export's tower are in it already."""
        values: Any = self.values
        return values.float().numpy() if hasattr(values, "numpy") else values


@dataclass(frozen=True)
class Frame:
    """A frame stands around an image's tokens in a prompt. Only layouts with markup write the text."""

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    before_text: str = ""
    after_text: str = ""


def image_settings(base: Base) -> dict[str, Any]:
    """Return a transformers checkpoint's settings for preparing images, which are empty if it has none."""
    if base.file("preprocessor_config.json"):
        return base.read_json("preprocessor_config.json")
    if base.file("processor_config.json"):
        return base.read_json("processor_config.json").get("image_processor", {})
    return {}


def pixels(images: Sequence[Image], options: Mapping[str, Any]) -> NDArray[np.float32]:
    """Return normalised pixels, [images, 3, size, size], by the options `size`, `resample`, `mean` and `std`.

    Images are squashed, as a crop would hide their edges.
    """
    import numpy as np
    from PIL.Image import Resampling

    size, resample = (options["size"],) * 2, Resampling[options["resample"].upper()]
    values = np.stack([np.asarray(image.resize(size, resample), np.float32) for image in images])
    mean, std = (np.array(options[key], np.float32) for key in ("mean", "std"))
    return ((values / 255 - mean) / std).astype(np.float32, copy=False).transpose(0, 3, 1, 2)


def phrase_ids(tokenizer: Any, phrases: Sequence[str]) -> NDArray[np.int64]:
    """Return a text side's tokens, [phrases, length], of phrases in lower case. None becomes a control token."""
    import numpy as np

    tokenizer.encode_special_tokens = True
    return np.array([tokenizer.encode(phrase.lower()).ids for phrase in phrases], np.int64)


class TextSide(ABC):
    """A tower's own text encoder, whose vectors can be compared with the tower's features by their cosine."""

    _module: Any = None

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """Its `tokenizers.Tokenizer`, which must cut and pad every phrase to one length."""

    @abstractmethod
    def module(self, dtype: torch.dtype) -> torch.nn.Module:
        """Load the module from tokens, [phrases, length], to vectors, [phrases, width]."""

    def vectors(self, phrases: Sequence[str], device: str, dtype: torch.dtype) -> NDArray[np.float32]:
        """Encode phrases, as [phrases, width]."""
        import torch

        from zoo.plugins.linears import quickened

        ids = torch.from_numpy(phrase_ids(self.tokenizer, phrases)).to(device)
        with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
            if self._module is None:
                module = self.module(dtype).to(device)
                self._module = quickened(module, module, ids[:1])
            # oneDNN rounds a product of one row differently from all others.
            return self._module(ids.expand(max(2, len(ids)), -1))[: len(ids)].float().cpu().numpy()


class Tower(ABC):
    """A frozen image encoder. Making one must read no weights: its features may all be stored already."""

    view_options: tuple[str, ...] = ()
    """The options that only `view` reads. Towers that differ in no others share their stored outputs."""

    def __init__(self, base: Base) -> None:
        self.base = base

    @abstractmethod
    def features(self, images: Sequence[Image], device: str, dtype: torch.dtype) -> list[Features]:
        """Encode RGB images. No image's features may depend on another's."""

    def outputs(self, images: Sequence[Image], device: str, dtype: torch.dtype) -> list[Features]:
        """Return what to store of each image: all that one pass gives, whatever the `view_options` are."""
        return self.features(images, device, dtype)

    def view(self, outputs: Features) -> Features:
        """Return an image's features, from its stored `outputs`."""
        return outputs

    def module(self, dtype: torch.dtype) -> torch.nn.Module | None:
        """Load it as one module, from `pixels` by its options to [images, tokens, width]. An export needs this."""
        return None

    @property
    def text(self) -> TextSide | None:
        """The text side, if the features can be compared with its vectors."""
        return None

    @property
    def frame(self) -> Frame:
        return Frame()

    @property
    def tokens(self) -> int | None:
        """How many tokens every image takes, if that is fixed."""
        return None


class OwnTower(Tower):
    """The tower inside a multimodal transformers checkpoint, with that checkpoint's image processor."""

    _parts: tuple[Any, Any] | None = None

    @staticmethod
    def is_in(base: Base) -> bool:
        """Return whether a base has a tower. One on the Hub is assumed to, so that planning fetches nothing."""
        return not base.is_local or bool(base.config.get("vision_config"))

    @property
    def processor_settings(self) -> dict[str, Any]:
        return image_settings(self.base)

    @abstractmethod
    def load(self, config: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        """Return the image processor and the model, given the whole checkpoint's config."""

    @abstractmethod
    def encode(self, model: Any, inputs: Any) -> Features:
        """Encode one image, from what the processor made of it."""

    def features(self, images: Sequence[Image], device: str, dtype: torch.dtype) -> list[Features]:
        if self._parts is None:
            if not self.base.config.get("vision_config"):
                raise InputError(f"{self.base.source} is a text-only checkpoint, and cannot take images")
            processor, model = self.load(read_config(self.base), dtype)
            self._parts = processor, model.to(device)
        processor, model = self._parts
        try:
            prepared = [processor(images=[image], return_tensors="pt") for image in images]
        except ValueError as error:
            raise InputError(f"the base's image processor refuses the image: {error}") from None
        return [self.encode(model, inputs.to(device, dtype=dtype)) for inputs in prepared]


@dataclass
class Eyes:
    """A vision adapter. As it stands, it feeds a tower's features to the torso unchanged."""

    tower: Tower

    @property
    def options(self) -> dict[str, Any]:
        """The options that a package stores, with all that decides an image's pixels filled in."""
        return self.tower.base.options

    def projector(self, torso: Torso) -> torch.nn.Module | None:
        """Return a fresh trainable map from features to the torso's token embeddings."""
        return None

    def align(
        self,
        projector: torch.nn.Module,
        phrases: Sequence[str],
        read: Callable[[Sequence[str]], torch.Tensor],
        embed: Callable[[str], torch.Tensor],
    ) -> None:
        """Give a fresh projector a head start with no images, if the tower has a text side.

        `read` gives that side's unit vectors of any phrases, and `embed` the torso's embedding of one. Such a
        projector must also have the methods `match` and `evidence`, as the built-in graft's has.
        """

    def refine(
        self, projector: torch.nn.Module, images: Sequence[Features], words: torch.Tensor, shown: torch.Tensor
    ) -> None:
        """Fit an aligned projector to training images, before `start`. There may be no words.

        `words` are as `match` takes them. `shown`, [images, words], is 1 where an image is known to show a word,
        -1 where it is known not to, and else 0.
        """

    def start(self, projector: torch.nn.Module, examples: Iterable[tuple[Features, torch.Tensor]]) -> None:
        """Give a fresh projector a head start, from images and the embeddings of words that describe them."""
