"""A model's images in torch: its tower and projector, and the store of labelled rows' features."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from safetensors.torch import load, save

from zoo.chunking import chunks
from zoo.data.images import Source
from zoo.files import digest_of, file_digest
from zoo.hardware import DTYPES
from zoo.model.passes import unless_out_of_memory
from zoo.model.seeing import Sight, Vectors
from zoo.model.spec import VisionSpec
from zoo.plugins import Device, Eyes, Features, Frame, Torso
from zoo.plugins.batch import Words
from zoo.plugins.manager import plugin
from zoo.plugins.tensors import Tensors, check_fit, snapshot, to_device
from zoo.progress import progress
from zoo.registry.bases import Pinned
from zoo.store import Artifact, RowCache

IMAGES_AT_ONCE = {False: 4, True: 64}
"""On a CPU, and on a GPU."""


class ImageEncoder(Sight):
    """A model's tower and projector. With no `projector` weights, fresh ones are drawn from torch's generator."""

    def __init__(
        self, spec: VisionSpec, base: Pinned, torso: Torso, device: Device, projector: Tensors | None = None
    ) -> None:
        self.base, self.device = base, device
        native = plugin(base.plugin).ask("tower", base=torso.base)
        self.eyes: Eyes = plugin(spec.plugin).ask("eyes", tower=spec.tower and spec.tower.files(), own=native)
        super().__init__(spec, self.eyes.tower.text is not None)
        self.projector: Any = self.eyes.projector(torso)
        if self.projector is not None:
            if projector is not None:
                check_fit(self.projector, projector, "projector.safetensors")
                self.projector.load_state_dict(projector)
            self.projector.to(device.name)
        self._stored: RowCache | None = None

    @property
    def frame(self) -> Frame:
        return self.eyes.tower.frame

    @property
    def tower_identity(self) -> dict[str, Any]:
        """All that an image's features depend on, besides the image."""
        files = (self.spec.tower or self.base).identity
        return {
            "files": files,
            "budget": [self.spec.max_pixels, self.spec.max_side],
            "dtype": self.device.dtype,
        }

    @property
    def identity(self) -> str:
        weights = save(snapshot(self.projector)).hex() if self.projector else None
        return digest_of([self.tower_identity, weights])

    def run_tower(self, images: Sequence[Image]) -> list[Features]:
        return self._run(self.eyes.tower.features, images)

    @torch.no_grad()
    def _run(self, method: Callable[..., list[Features]], images: Sequence[Image]) -> list[Features]:
        encoded = method(images, self.device.name, DTYPES[self.device.dtype])
        return [Features(features.values.cpu().contiguous(), features.grid) for features in encoded]

    def _outputs(self, images: Sequence[Image]) -> list[Features]:
        """What to store of images. Those that do not fit in memory together are encoded by halves."""
        if not (half := len(images) // 2):
            return self._run(self.eyes.tower.outputs, images)
        together = unless_out_of_memory(lambda: self._run(self.eyes.tower.outputs, images))
        return together or self._outputs(images[:half]) + self._outputs(images[half:])

    def _features(self, source: Source, digest: str) -> Features:
        if self._stored is None or digest not in self._stored:
            return super()._features(source, digest)
        ((name, values),) = load(self._stored[digest]).items()
        grid = json.loads(name)
        return self.eyes.tower.view(Features(values, grid and tuple(grid)))

    def run_text(self, phrases: Sequence[str]) -> Vectors:
        text, stored, where = (
            self.eyes.tower.text,
            self._stored,
            (self.device.name, DTYPES[self.device.dtype]),
        )
        assert text, "only a tower with a text side reads phrases"
        if stored is None:
            return text.vectors(phrases, *where)
        keys = {json.dumps(phrase): phrase for phrase in phrases}  # in quotes, unlike any image's digest
        if missing := [key for key in keys if key not in stored]:
            vectors = text.vectors([keys[key] for key in missing], *where)
            stored.update(zip(missing, (vector.tobytes() for vector in vectors), strict=True))
        return np.stack([np.frombuffer(stored[key], np.float32) for key in keys])

    @contextmanager
    def storing(self, paths: Iterable[Path]) -> Iterator[None]:
        """Encode the images and phrases of labelled rows once for all arms, seeds and epochs.

        Requests are never stored.
        """
        identity = self.tower_identity
        for key in self.eyes.tower.view_options:
            identity["files"]["options"].pop(key, None)
        with RowCache(Artifact.of("features", **identity)) as cache:
            missing = {digest: path for path in paths if (digest := file_digest(path)) not in cache}
            with progress(f"{self.spec.name}: encoding images", len(missing)) as advance:
                for digests in chunks(missing, IMAGES_AT_ONCE[self.device.is_gpu]):
                    encoded = self._outputs([self.read(missing[digest]) for digest in digests])
                    stored = (save({json.dumps(features.grid): features.values}) for features in encoded)
                    cache.update(zip(digests, stored, strict=True))
                    advance(len(digests))
            outer, self._stored = self._stored, cache
            try:
                yield
            finally:
                self._stored = outer

    def embed(self, images: Sequence[Features]) -> list[torch.Tensor]:
        values = [to_device(image.values, torch.device(self.device.name)) for image in images]
        if self.projector is None:
            return values
        if not torch.is_grad_enabled():
            return [self.projector(tokens.float()) for tokens in values]
        return list(self.projector(torch.cat(values).float()).split([len(tokens) for tokens in values]))

    def match_one(self, words: Words, image: Features, number: int) -> Sequence[torch.Tensor]:
        arrays = words.vectors, words.earlier, words.pooling, image.as_array(), np.array([number])
        inputs = [to_device(torch.from_numpy(array), torch.device(self.device.name)) for array in arrays]
        with torch.autocast(inputs[0].device.type, enabled=False):
            return self.projector.match(*inputs)

    @torch.no_grad()
    def evidence(self, phrases: Sequence[str], image: Features) -> Vectors:
        vectors = torch.from_numpy(self.vectors(phrases)).to(self.device.name)
        return self.projector.evidence(vectors, image.values.to(vectors)).cpu().numpy()


@contextmanager
def storing(image_encoder: ImageEncoder | None, rows: Iterable[Any]) -> Iterator[None]:
    """`ImageEncoder.storing` for these rows' images, if there are any."""
    paths = [path for row in rows for path in row.images]
    if image_encoder is None or not paths:
        yield
        return
    with image_encoder.storing(paths):
        yield
