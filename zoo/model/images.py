"""A model's images: from what the user gave to the embeddings that the torso reads."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from zoo.chunking import chunks
from zoo.data.images import MAX_IMAGES, Source, as_source, image_digest, read_image, shrink
from zoo.files import digest_of, file_digest
from zoo.hardware import DTYPES
from zoo.model.spec import VisionSpec
from zoo.plugins import Device, Eyes, Features, InputError, Torso
from zoo.plugins.errors import error_context
from zoo.plugins.manager import plugin
from zoo.plugins.tensors import Tensors, check_fit, snapshot, to_device
from zoo.progress import progress
from zoo.registry.bases import Pinned
from zoo.store import Artifact, RowCache

RECENT_IMAGES = 32
IMAGES_AT_ONCE = {False: 4, True: 64}
"""On a CPU, and on a GPU."""


class ImageEncoder:
    """A model's tower and projector. With no `projector` weights, fresh ones are drawn from torch's generator."""

    def __init__(
        self, spec: VisionSpec, base: Pinned, torso: Torso, device: Device, projector: Tensors | None = None
    ) -> None:
        self.spec, self.base, self.device = spec, base, device
        native = plugin(base.plugin).ask("tower", base=torso.base)
        self.eyes: Eyes = plugin(spec.plugin).ask("eyes", tower=spec.tower and spec.tower.files(), own=native)
        self.projector = self.eyes.projector(torso)
        if self.projector is not None:
            if projector is not None:
                check_fit(self.projector, projector, "projector.safetensors")
                self.projector.load_state_dict(projector)
            self.projector.to(device.name)
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._stored: RowCache | None = None
        self._lock = threading.Lock()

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

    def encode(self, images: Sequence[Any]) -> list[Features]:
        """Each image's features. One that was seen lately is not encoded again."""
        if len(images) > MAX_IMAGES:
            raise InputError(f"{len(images)} images; at most {MAX_IMAGES} are allowed in a request")
        found = []
        for number, image in enumerate(images, 1):
            with error_context(f"image {number}"):
                found.append(self._features(as_source(image)))
        return found

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()

    def _features(self, source: Source) -> Features:
        digest = image_digest(source)
        if self._stored is not None and digest in self._stored:
            tensors = load(self._stored[digest])
            ((name, values),) = tensors.items()
            grid = json.loads(name)
            return Features(values, grid and tuple(grid))
        with self._lock:
            self._recent[digest] = features = self._recent.pop(digest, None) or self._encode([source])[0]
            if len(self._recent) > RECENT_IMAGES:
                self._recent.popitem(last=False)
        return features

    @torch.no_grad()
    def _encode(self, sources: Sequence[Source]) -> list[Features]:
        images = [shrink(read_image(source), self.spec.max_pixels, self.spec.max_side) for source in sources]
        encoded = self.eyes.tower.features(images, self.device.name, DTYPES[self.device.dtype])
        return [Features(features.values.cpu().contiguous(), features.grid) for features in encoded]

    @contextmanager
    def storing(self, paths: Iterable[Path]) -> Iterator[None]:
        """Encode the images of labelled rows once for all arms, seeds and epochs. Requests are never stored."""
        with RowCache(Artifact.of("features", **self.tower_identity)) as cache:
            missing = {digest: path for path in paths if (digest := file_digest(path)) not in cache}
            with progress(f"{self.spec.name}: encoding images", len(missing)) as advance:
                for digests in chunks(missing, IMAGES_AT_ONCE[self.device.is_gpu]):
                    encoded = self._encode([missing[digest] for digest in digests])
                    stored = (save({json.dumps(features.grid): features.values}) for features in encoded)
                    cache.update(zip(digests, stored, strict=True))
                    advance(len(digests))
            self._stored = cache
            try:
                yield
            finally:
                self._stored = None

    def embed(self, images: Sequence[Features]) -> list[torch.Tensor]:
        """Each image's token embeddings [tokens, width]. In answering, no image may move another's last bits."""
        values = [to_device(image.values, torch.device(self.device.name)) for image in images]
        if self.projector is None:
            return values
        if not torch.is_grad_enabled():
            return [self.projector(tokens.float()) for tokens in values]
        return list(self.projector(torch.cat(values).float()).split([len(tokens) for tokens in values]))


@contextmanager
def storing(image_encoder: ImageEncoder | None, rows: Iterable[Any]) -> Iterator[None]:
    """`ImageEncoder.storing` for these rows' images, if there are any."""
    paths = [path for row in rows for path in row.images]
    if image_encoder is None or not paths:
        yield
        return
    with image_encoder.storing(paths):
        yield
