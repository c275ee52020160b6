"""Turning weights into a package on the shelf."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zoo.files import write_json
from zoo.packages.card import model_card
from zoo.packages.loading import RECORD
from zoo.packages.probes import write_probes
from zoo.packages.shelf import record_seen, shelf, shelve
from zoo.packages.sums import write_sums
from zoo.scoring.scorer import Scorer
from zoo.store import Step

BASE_FOLDER = "base"


def write_package(folder: Path, scorer: Scorer, record: dict[str, Any]) -> str:
    """Fill a folder with a package, and return its digest. A merged base is copied in."""
    weights = scorer.weights
    if weights.spec.merged:
        shutil.copytree(weights.spec.base.source, folder / BASE_FOLDER)
        weights = weights.with_spec(base=weights.spec.base.model_copy(update={"source": f"./{BASE_FOLDER}"}))
    weights.save(folder)
    write_json(folder / RECORD, record)
    write_probes(folder, scorer.decider)
    (folder / "README.md").write_text(model_card(weights.spec, record), encoding="utf-8")
    return write_sums(folder)


def package(scorer: Scorer, record: dict[str, Any], seen: Iterable[str]) -> str:
    """Put the model on the shelf, unless it is there, and return its digest.

    `record` says how it was made, and holds its `scores` by split.
    """

    def shelved() -> str:
        with tempfile.TemporaryDirectory(prefix=".", dir=shelf()) as scratch:
            folder = Path(scratch, "package")
            folder.mkdir()
            digest = write_package(folder, scorer, record)
            record_seen(digest, seen)
            shelve(folder, digest)
        return digest

    spec = scorer.weights.spec.model_dump(mode="json")
    step = Step.of("package", model=scorer.key, spec=spec, record=record)
    step.run(lambda folder: (folder / "digest").write_text(shelved()))
    digest = (step.folder / "digest").read_text()
    return digest if (shelf() / digest).is_dir() else shelved()
