"""From a registry name, a file or a folder to rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from zoo.data import starter
from zoo.data.rows import Row, read_rows
from zoo.data.splits import sample
from zoo.plugins.errors import InputError
from zoo.registry import Registry
from zoo.registry.datasets import SPLITS, DatasetEntry


def read_dataset(name: str, registry: Registry, _inside: tuple[str, ...] = ()) -> dict[str, list[Row]]:
    """A dataset's rows by split. A file is all `train`; a folder has a file named for each split."""
    if name in _inside:
        raise InputError(f"dataset {name!r} includes itself")
    if name not in registry.datasets:
        path = registry.path_or_unknown("datasets", name)
        if not path.is_dir():
            return {"train": read_rows(path)}
        files = {split: file for split in SPLITS for file in path.glob(f"{split}.jsonl*")}
        if not files:
            raise InputError(f"the folder {path} has no train.jsonl or test.jsonl")
        return {split: read_rows(file) for split, file in files.items()}
    entry = registry.datasets[name]
    splits = starter.generate() if entry.generator else read_parts(entry.parts, registry, (*_inside, name))
    return {split: _finish(rows, entry) for split, rows in splits.items()}


def read_parts(
    parts: dict[str, Sequence[str]], registry: Registry, _inside: tuple[str, ...] = ()
) -> dict[str, list[Row]]:
    """Rows for each split from its named sources. A training source also fills the splits that have none."""
    splits: dict[str, list[Row]] = {}
    for split, sources in parts.items():
        for source in sources:
            found = read_dataset(source, registry, _inside)
            if split != "train":
                found = {split: found.get(split) or evaluation_rows(found)}
            for name, rows in found.items():
                if name == split or name not in parts:
                    splits.setdefault(name, []).extend(rows)
    return splits


def evaluation_rows(splits: dict[str, list[Row]]) -> list[Row]:
    """The rows that a dataset stands for when it is only evaluated."""
    return splits.get("test") or next(iter(splits.values()))


def _finish(rows: list[Row], entry: DatasetEntry) -> list[Row]:
    if entry.max_rows_per_family or entry.max_options:
        rows = cap_by_family(rows, entry.max_rows_per_family, entry.max_options)
    if entry.teachers:
        rows = [replace(row, teachers=(*row.teachers, *entry.teachers)) for row in rows]
    return rows


def cap_by_family(rows: Iterable[Row], max_rows: int | None, max_options: int | None) -> list[Row]:
    counts: Counter[str] = Counter()
    kept = []
    for row in sample(rows, None):
        if max_options is None or len(row.question.names) <= max_options:
            counts[row.family] += 1
            if max_rows is None or counts[row.family] <= max_rows:
                kept.append(row)
    return kept


def planned_rows(names: Sequence[str], registry: Registry, _inside: tuple[str, ...] = ()) -> int | None:
    """About how many rows these datasets hold, if reading them means a download; else None."""
    return None
