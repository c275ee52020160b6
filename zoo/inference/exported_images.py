"""A graft, run from its ONNX graphs in fp32. No torch is imported."""

import json
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from tokenizers import Tokenizer

from zoo.model.seeing import GRAFT, TEXT_TOKENIZER, Sight, Vectors
from zoo.model.spec import VisionSpec
from zoo.plugins import Features, Frame
from zoo.plugins.batch import Words
from zoo.plugins.vision import phrase_ids, pixels


class ExportedGraft(Sight):
    """The graphs that `zoo.export.grafts` wrote in a folder. `open_graph` loads each when it is first run."""

    def __init__(self, spec: VisionSpec, folder: Path, open_graph: Callable[[Path], Any]) -> None:
        super().__init__(spec, (folder / TEXT_TOKENIZER).is_file())
        self.folder, self.described = folder, json.loads((folder / GRAFT).read_bytes())
        self._open = cache(open_graph)

    def _run(self, name: str, **inputs: Any) -> Any:
        return self._open(self.folder / f"{name}.onnx").run(None, inputs)[0]

    @property
    def frame(self) -> Frame:
        return Frame(**self.described["frame"])

    @cached_property
    def _tokenizer(self) -> Any:
        return Tokenizer.from_file(str(self.folder / TEXT_TOKENIZER))

    def run_tower(self, images: Sequence[Image]) -> list[Features]:
        prepared = np.ascontiguousarray(pixels(images, self.described["pixels"]))
        return [Features(self._run("tower", pixels=one[None])[0]) for one in prepared]

    def run_text(self, phrases: Sequence[str]) -> Vectors:
        """Each runs alone, so that no other moves its last bits."""
        return np.concatenate(
            [self._run("text", ids=ids[None]) for ids in phrase_ids(self._tokenizer, phrases)]
        )

    def embed(self, images: Sequence[Features]) -> list[Any]:
        return [self._run("projector", features=image.as_array()) for image in images]

    def match_one(self, words: Words, image: Features, number: int) -> Sequence[Any]:
        inputs = {"words": words.vectors, "earlier": words.earlier, "pooling": words.pooling}
        inputs |= {"features": image.as_array(), "number": np.array([number], np.int64)}
        return self._open(self.folder / "match.onnx").run(None, inputs)

    def evidence(self, phrases: Sequence[str], image: Features) -> Vectors:
        return self._run("evidence", phrases=self.vectors(phrases), features=image.as_array())
