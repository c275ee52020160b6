"""The models of one server: loaded together, found by the names that clients send, and replaced as names move."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.inference.decider import Decider, Prepared
from zoo.packages.loading import Package, find_model
from zoo.plugins import InputError, ZooError
from zoo.plugins.errors import first_line, unknown
from zoo.progress import logger
from zoo.registry import Registry, read_registry
from zoo.serving.settings import Refusal

if TYPE_CHECKING:
    from zoo.model.cache import TorsoCache

Caches = dict[str, "TorsoCache"]
DEFAULT_NAMES = ("", "default", "jev-latest", "gpt-6-luna")
"""These mean the first model. The last two are what System One's and OpenAI's clients send."""
PROBE = {"state": "a", "questions": {"probe": {"type": "noul", "instructions": "ok"}}}


@dataclass(frozen=True)
class Served:
    """A loaded model, with the request that checks its health and its entry in /v1/models."""

    decider: Decider
    reference: str
    probe: Prepared
    listing: dict[str, str]


class ModelPool:
    """The models of one server, by name. The first is the default.

    Any thread may read it while one calls `refresh`, which replaces its tables and never edits them.
    """

    def __init__(
        self,
        models: Sequence[str | Path],
        device: str | None = None,
        precision: str = "auto",
        runtime: str = "auto",
    ) -> None:
        if not models:
            raise InputError("give at least one model to serve")
        self._device, self._precision, self._runtime, registry = device, precision, runtime, read_registry()
        self.followed = {
            name: registry.candidates[name]
            for name in models
            if isinstance(name, str) and name in registry.candidates
        }
        """The registry's names that were given, each with the entry whose model is served."""
        self.stale: set[str] = set()
        """The names among them whose present model could not be loaded."""
        self.served: dict[str, Served] = {}
        self._caches: Caches = {}
        self._serve({given: find_model(given, registry) for given in models})
        free_memory()

    def find(self, name: object) -> Decider:
        """The model that a request's `model` stands for."""
        if not isinstance(name, str | None):
            raise InputError("`model` must be text")
        if decider := self._deciders.get(name or ""):
            return decider
        raise Refusal(404, str(unknown("model", str(name), self.served)))

    def refresh(self) -> set[Decider]:
        """Take the new model of each name that has moved, and return the models that get no more requests."""
        before, stale = {model.decider for model in self.served.values()}, set()
        for name in self.followed:
            try:
                self._follow(name, read_registry())
            except Exception as error:
                stale.add(name)
                cause = (
                    error if isinstance(error, ZooError) else f"{type(error).__name__}: {first_line(error)}"
                )
                logger.error(
                    f"Still serving {self._packages[name].reference}; {name} cannot be loaded: {cause}"
                )
        self.stale = stale
        return before - {model.decider for model in self.served.values()}

    def _follow(self, name: str, registry: Registry) -> None:
        if name not in registry.candidates:
            raise InputError("the registry no longer has that name")
        if (entry := registry.candidates[name]) != self.followed[name]:
            old, new = self._packages[name], find_model(name, registry)
            if new.digest != old.digest:
                self._serve(self._packages | {name: new})
                logger.info(f"Serving {new.reference} in place of {old.reference}")
            self.followed[name] = entry

    def _serve(self, packages: dict[str | Path, Package]) -> None:
        """Serve these, by what the user gave for each. If one fails to load, nothing changes."""
        found = {model.reference: model for model in packages.values()}
        namesakes = Counter(model.name for model in found.values())
        names = {key: model.name if namesakes[model.name] == 1 else key for key, model in found.items()}
        loaded = self._load(list(found.values()), names)
        by_reference = {reference: loaded[reference].decider for reference in found}
        for reference, decider in by_reference.items():
            decider.name = names[reference]  # a pinned version may have gained or lost a namesake
        # Beside other versions of it, a name means the version that was given by that name alone.
        named = {
            model.name: by_reference[model.reference]
            for given, model in packages.items()
            if given == model.name
        }
        named |= {decider.name: decider for decider in by_reference.values()}
        self._packages = {given: found[model.reference] for given, model in packages.items()}
        self._deciders = {
            **dict.fromkeys(DEFAULT_NAMES, next(iter(by_reference.values()))),
            **{f"{name}-latest": decider for name, decider in named.items() if "@" not in name},
            **named,
            **by_reference,
        }
        self.served = {names[reference]: loaded[reference] for reference in found}

    def _load(self, found: Sequence[Package], names: dict[str, str]) -> dict[str, Served]:
        """The models by reference. Those that are not served yet are loaded, and share their bases."""
        loaded = {model.reference: model for model in self.served.values()}
        caches, cache_of = self._shared(found, loaded.keys())
        for model in sorted(found, key=lambda model: -model.stored.spec.layers):
            if model.reference not in loaded:
                name, runtime, cache = names[model.reference], self._runtime, cache_of.get(model.reference)
                logger.info(f"Loading {name}")
                model.warn_if_uncalibrated()
                device = model.device(self._device, self._precision, runtime)
                decider = Decider(model.stored, device, name, cache, runtime, digest=model.digest)
                loaded[model.reference] = _warmed(decider, model)
                logger.info(
                    f"{name} runs in {decider.runtime_name}, on {device.name} in {decider.device.dtype}"
                )
        self._caches = caches
        return loaded

    def _shared(self, found: Sequence[Package], loaded: Set[str]) -> tuple[Caches, Caches]:
        """A cache for each base that several models in torch use: by the base's key, and by each model's reference."""
        in_torch = [model for model in found if not model.stored.is_export]
        if len(in_torch) < 2:
            return {}, {}
        in_torch[0].weights  # noqa: B018 (it says what a lite install lacks)
        from zoo.model.cache import TorsoCache, files_key

        bases = {model.reference: files_key(model.stored.spec.base) for model in in_torch}
        new = Counter(base for reference, base in bases.items() if reference not in loaded)
        caches = {
            base: self._caches.get(base) or TorsoCache()
            for base, count in Counter(bases.values()).items()
            if new[base] > 1 or (count > 1 and base in self._caches)
        }
        return caches, {reference: caches[base] for reference, base in bases.items() if base in caches}


def free_memory() -> None:
    """Let go of what loading, or a replaced model, left behind. A server of exports has no torch to ask."""
    if "torch" in sys.modules:
        from zoo import hardware

        hardware.free_memory()
    else:
        gc.collect()


def _warmed(decider: Decider, model: Package) -> Served:
    """Answer once now, and load any tower now, so that no request makes the server read or fetch anything."""
    probe = decider.prepare(PROBE)
    decider.reply([probe])
    if decider.image_encoder:
        from PIL import Image

        try:
            decider.image_encoder.encode([Image.new("RGB", (64, 64))])
        except (ZooError, OSError) as error:
            logger.warning(f"{decider.name} will refuse images: {error}")
            decider.image_encoder = decider.prompt_encoder.image_encoder = None
    spec, takes = decider.spec, "text and images" if decider.image_encoder else "text"
    listing = {
        "description": f"{model.reference}: {spec.layers} layers of {spec.base.name}; "
        f"takes {takes}, up to {spec.prompt.window} tokens",
        "release_date": datetime.fromtimestamp(model.folder.stat().st_mtime, UTC).date().isoformat(),
        "digest": model.digest,
    }
    return Served(decider, model.reference, probe, listing)
