"""A new package of the same model: with its base and tower inside, or with a licence."""

import shutil
from pathlib import Path

from zoo.model.merge import with_own_base, with_own_tower
from zoo.packages.loading import Package
from zoo.packages.model_store import record_seen
from zoo.packages.probes import PROBES, Probes, replay_probes
from zoo.packages.writing import write_files


def repacked(model: Package, scratch: Path, with_base: bool, license: str | None) -> Package:
    """The new package is in `scratch`. A base that was copied must first give the model's stored answers."""
    weights, folder = model.weights, scratch / "package"
    record = model.record | ({"license": license} if license else {})
    outside = {
        part: files
        for part, files in weights.spec.checkpoints.items()
        if with_base and Path(files.source).parent != model.folder.resolve()
    }
    if not outside and not license:
        return model
    folder.mkdir()
    for part, files in outside.items():
        weights = (with_own_base if part == "base" else with_own_tower)(weights, folder / part)
        if files.revision:
            record[part] = {"source": files.source, "revision": files.revision}
    if (model.folder / PROBES).is_file():
        shutil.copyfile(model.folder / PROBES, folder / PROBES)
    elif outside:
        Probes.of(model.weights).write(folder)
    made = Package(model.name, folder, write_files(folder, weights, record))
    if outside:
        replay_probes(
            folder,
            made.decider(precision=made.exact_precision(), runtime=made.own_runtime),
            may_be_empty=True,
        )
    record_seen(made.digest, model.seen_rows)
    return made
