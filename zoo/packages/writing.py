"""Writing a model as a package, and putting it in the model store."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.data.splits import SeenRows
from zoo.files import write_json
from zoo.model.spec import MANIFEST, Spec, moved
from zoo.model.weights import Weights
from zoo.packages.card import model_card
from zoo.packages.model_store import RECORD, record_seen, scratch_folder, store_package
from zoo.packages.probes import Probes
from zoo.packages.sums import write_sums


def write_files(folder: Path, weights: Weights, record: dict[str, Any]) -> str:
    """Fill a folder with all of a package but its probes, and return its digest.

    A merged base, or a base or tower that is inside another package, is copied in.
    """
    inside = {}
    for part, files in weights.spec.checkpoints.items():
        source = Path(files.source)
        is_merged = part == "base" and weights.spec.merged and "converted_from" not in record
        is_packaged = source.name == part and (
            source.parent == folder or (source.parent / MANIFEST).is_file()
        )
        if source.is_absolute() and (is_merged or is_packaged):
            if source.parent != folder:
                shutil.copytree(source, folder / part, copy_function=shutil.copyfile)
            inside[files.source] = f"./{part}"
    spec = weights.spec.with_files(lambda files: moved(files, inside.get(files.source, files.source)))
    replace(weights, spec=spec).save(folder)
    return seal(folder, spec, record)


def seal(folder: Path, spec: Spec, record: dict[str, Any]) -> str:
    """Write a package's settings, record, card and sums, and return its digest."""
    write_json(folder / MANIFEST, spec.model_dump(mode="json"))
    write_json(folder / RECORD, record)
    (folder / "README.md").write_text(model_card(spec, record), encoding="utf-8")
    return write_sums(folder)


def store_model(weights: Weights, record: dict[str, Any], probes: Probes | None, seen: SeenRows) -> str:
    """Put a model in the store, unless it is there, and return its digest. This is the last step of `finalize`.

    `record` says how it was made, and holds its `scores` by split. An imported model has no rows to be finalized
    on, and no `probes`: it is not run, so that its digest is the same on every machine.
    """
    with scratch_folder() as scratch:
        folder = scratch / "package"
        folder.mkdir()
        if probes:
            probes.write(folder)
        digest = write_files(folder, weights, record)
        record_seen(digest, seen)
        store_package(folder, digest)
    return digest
