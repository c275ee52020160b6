"""Finding a model by name, path or Hub id, and loading it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.packages.archive import unpack
from zoo.packages.shelf import by_digest, check_name_is_free, read_seen, reference, shelf
from zoo.packages.sums import check_sums
from zoo.plugins.errors import InputError
from zoo.registry import Registry, read_registry
from zoo.registry.bases import HUB_ID

if TYPE_CHECKING:
    from zoo.model.decider import Decider
    from zoo.model.weights import Weights
    from zoo.scoring.scorer import Scorer

RECORD = "recipe.json"


@dataclass(frozen=True)
class Model:
    """A verified package."""

    name: str
    folder: Path
    digest: str

    @property
    def reference(self) -> str:
        return reference(self.name, self.digest)

    @cached_property
    def weights(self) -> Weights:
        from zoo.model.weights import Weights

        return Weights.read(self.folder)

    @property
    def record(self) -> dict[str, Any]:
        """How it was made, and its scores."""
        return json.loads((self.folder / RECORD).read_bytes())

    @property
    def seen(self) -> set[str]:
        return read_seen(self.digest)

    def scorer(self, device: str | None = None, precision: str = "auto") -> Scorer:
        from zoo.hardware import choose_device
        from zoo.scoring.scorer import Scorer

        return Scorer(self.weights, self.digest, choose_device(device, precision), self.name)


def find_model(model: str | Path, registry: Registry | None = None) -> Model:
    """`model` is a registry name, `name@digest`, a package folder or archive, or a Hub id."""
    registry, text = registry or read_registry(), str(model)
    name, _, prefix = text.rpartition("@")
    entry = None if isinstance(model, Path) else registry.candidates.get(text)
    if entry:
        name, folder = text, _fetch(entry.source, entry.revision, registry)
    elif name and "/" not in text and not Path(text).exists():
        folder = by_digest(prefix)
    else:
        name, folder = Path(text).absolute().name.removesuffix(".tar"), _fetch(text, None, registry)
    if not (folder / "zoo.json").is_file():
        raise InputError(f"{folder} is not a package: it has no zoo.json")
    digest = check_sums(folder, ["zoo.json", RECORD])
    if entry and entry.digest and not digest.startswith(entry.digest):
        raise InputError(
            f"{folder} does not hold the model that the registry names {name!r}: its digest differs"
        )
    return Model(name, folder, digest)


def _fetch(source: str, revision: str | None, registry: Registry) -> Path:
    if HUB_ID.fullmatch(source) and not Path(source).exists() and not source.endswith(".tar"):
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(source, revision=revision))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(
                f"{source} is no local path, and cannot be fetched from the Hub: {cause}"
            ) from error
    path = registry.path_or_unknown("candidates", source).absolute()
    return path if path.is_dir() else unpack(path)


def check_name_for(name: str, run: str, registry: Registry, replace: bool) -> None:
    """Before any work: the name must be free, or already that of what this run makes."""
    digest = name in registry.candidates and registry.candidates[name].digest
    if not (
        digest
        and (shelf() / digest).is_dir()
        and Model(name, shelf() / digest, digest).record.get("run") == run
    ):
        check_name_is_free(name, registry, replace)


def load(model: str | Path, *, device: str | None = None, precision: str = "auto") -> Decider:
    """Load a model by name, `name@digest`, package folder or archive, or Hub id."""
    return find_model(model).scorer(device, precision).decider
