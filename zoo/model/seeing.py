"""What any runtime does with a request's images: reading, limiting and remembering them. No torch is imported."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.images import MAX_IMAGES, Source, as_source, image_digest, read_image, shrink
from zoo.model.spec import VisionSpec
from zoo.plugins import Features, Frame, InputError
from zoo.plugins.batch import Tree, Words
from zoo.plugins.errors import error_context

if TYPE_CHECKING:
    from PIL.Image import Image

RECENT_IMAGES, RECENT_PHRASES = 32, 8192
PHRASES_AT_ONCE = 16
GRAFT, TEXT_TOKENIZER = "graft.json", "phrases.json"
"""In an export: how images are prepared and framed, and the tokenizer of the tower's text side."""
Vectors = NDArray[np.float32]


class Sight(ABC):
    """A model's tower and projector. A subclass runs them, and its own arrays stand for `Any`."""

    def __init__(self, spec: VisionSpec, has_text: bool) -> None:
        self.spec, self.has_text = spec, has_text
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._phrases: OrderedDict[str, Vectors] = OrderedDict()
        self._lock = threading.Lock()

    @property
    @abstractmethod
    def frame(self) -> Frame: ...

    @abstractmethod
    def run_tower(self, images: Sequence[Image]) -> list[Features]: ...

    @abstractmethod
    def run_text(self, phrases: Sequence[str]) -> Vectors:
        """The text side's vectors, [phrases, width]."""

    @abstractmethod
    def embed(self, images: Sequence[Features]) -> list[Any]:
        """Each image's token embeddings, [tokens, width]. In answering, no image may move another's last bits."""

    @abstractmethod
    def match_one(self, words: Words, image: Features, number: int) -> Sequence[Any]:
        """What `match` gives, for a request's image of this `number`."""

    @abstractmethod
    def evidence(self, phrases: Sequence[str], image: Features) -> Vectors:
        """The tower's own log-odds, [phrases], that an image shows what each phrase says."""

    def match(self, tree: Tree) -> list[Any]:
        """The marks of a tree's images on its words, [words, width], and their shifts of its `pooling`'s rows."""
        assert tree.words, "only a tree with words is matched"
        found = [self.match_one(tree.words, image, number) for number, (_, image) in enumerate(tree.images)]
        return [sum(parts) for parts in zip(*found, strict=True)]

    def encode(self, images: Sequence[Any]) -> list[Features]:
        """Each image's features. One that was seen lately is not encoded again."""
        if len(images) > MAX_IMAGES:
            raise InputError(f"{len(images)} images; at most {MAX_IMAGES} are allowed in a request")
        found = []
        for number, image in enumerate(images, 1):
            with error_context(f"image {number}"):
                source = as_source(image)
                found.append(self._features(source, image_digest(source)))
        return found

    def read(self, source: Source) -> Image:
        return shrink(read_image(source), self.spec.max_pixels, self.spec.max_side)

    def _features(self, source: Source, digest: str) -> Features:
        with self._lock:
            features = self._recent.pop(digest, None) or self.run_tower([self.read(source)])[0]
            self._recent[digest] = features
            if len(self._recent) > RECENT_IMAGES:
                self._recent.popitem(last=False)
        return features

    def vectors(self, phrases: Sequence[str]) -> Vectors:
        """The text side's unit vectors, [phrases, width]. A phrase that was seen lately is not encoded again."""
        with self._lock:
            found = {phrase: self._phrases.pop(phrase, None) for phrase in dict.fromkeys(phrases)}
            missing = [phrase for phrase, vector in found.items() if vector is None]
            for start in range(0, len(missing), PHRASES_AT_ONCE):
                vectors = self.run_text(some := missing[start : start + PHRASES_AT_ONCE])
                found.update(zip(some, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), strict=True))
            known = {phrase: vector for phrase, vector in found.items() if vector is not None}
            self._phrases.update(known)
            while len(self._phrases) > RECENT_PHRASES:
                self._phrases.popitem(last=False)
        return np.stack([known[phrase] for phrase in phrases])

    def forget(self) -> None:
        """Drop the images. Phrases stay, as a model's questions come again."""
        with self._lock:
            self._recent.clear()

    @contextmanager
    def storing(self, paths: Iterable[Path]) -> Iterator[None]:
        """While this is open, the images of labelled rows may be stored."""
        yield
