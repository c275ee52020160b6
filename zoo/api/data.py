"""The functions behind `zoo data`: looking at, building and cleaning rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from zoo.data.arguments import ColumnName, ColumnNames, StrPath, column_keys, columns_among, listed, public
from zoo.data.content import write_json_lines
from zoo.data.datasets import read_dataset
from zoo.data.rows import Row, write_rows
from zoo.data.tables.checking import check_table
from zoo.data.tables.frames import Data, as_source, source_named
from zoo.files import refuse_overwrite
from zoo.plugins.errors import InputError, unknown
from zoo.registry import read_registry
from zoo.registry.datasets import Columns


class LabelReport(TypedDict):
    """What `check_data` finds in one label column. A number in a list is a line, or a position in a frame."""

    type: str
    """`noul` (yes or no), `choice`, `score` (ordered levels) or `tags`."""
    labelled: int
    counts: dict[str, int]
    """The number of rows of each class."""
    blank: list[int]
    read_as: dict[str, str]
    """The class that each other spelling is read as."""
    conflicts: list[dict[str, Any]]
    """The `lines` and `labels` of each text that has several labels."""
    alike: list[dict[str, Any]]
    """Pairs of `labels` that may differ only by a slip."""
    rare: dict[str, list[int]]


class DataReport(TypedDict):
    """The result of `check_data`."""

    rows: int
    unit: str
    """What the numbers count: `line` or `row`."""
    errors: list[str]
    """Whatever would stop training. All else is advice."""
    labels: dict[str, LabelReport]
    no_text: list[int]
    duplicates: list[list[int]]
    guesses: list[str]
    """What was guessed about the label columns."""
    base: dict[str, Any] | None
    """Whether the base is `refused` for these texts, and the `findings` about how it reads them."""
    questions: str | None
    """The path of the questions file that was written."""


class WrittenSplit(TypedDict):
    """One split that `build_data` wrote."""

    rows: int
    out: str


class DropCounts(TypedDict):
    """How many rows were kept, and how many were dropped for each reason."""

    rows: int
    kept: int
    dropped: dict[str, int]


class DropReport(DropCounts):
    """The result of `decontaminate` and of `dedupe`."""

    by_source: dict[str, DropCounts]
    data: str
    against: list[str]
    out: str
    report: str
    """The path of a copy of this result."""
    suite_rows: NotRequired[int]
    blocked: NotRequired[dict[str, list[str]]]
    states_only: NotRequired[bool]
    images: NotRequired[int]
    evaluation_images: NotRequired[int]
    unreadable: NotRequired[dict[str, str]]
    pairs: NotRequired[list[dict[str, Any]]]
    """Each pair of images that look alike, with its `distance`, and whether it was `dropped`."""


class BuiltLines(TypedDict):
    """The result of `build_vqa`, `build_coco` and `compose_data`."""

    kind: str
    """`rows` or `captions`."""
    lines: int
    skipped: dict[str, int]
    """How many records were skipped for each reason."""
    out: str


@public
def show_data(
    data: Data,
    *,
    split: str | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
) -> list[dict[str, Any]]:
    """Return the rows as they are understood, each with its `state`, its `question` and its `label`.

    Args:
        data: A dataset's name, a path, or data in memory.
        split: Which split of a dataset. By default, its first.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`.
    """
    source = as_source(data)
    columns = columns_among(locals())
    return [row.dump() for row in _one_split(source, columns, split)]


def _one_split(source: Any, columns: Columns | None, split: str | None) -> list[Row]:
    splits = read_dataset(source, read_registry(), columns)
    if split and split not in splits:
        raise unknown("split", split, splits)
    return splits[split or next(iter(splits))]


@public
def check_data(
    table: Data,
    *,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    write_questions: StrPath | None = None,
    base: StrPath | None = None,
) -> DataReport:
    """Report a table's classes, blanks, repeats, conflicts and rare classes, and whether a base can read it.

    Args:
        table: A path, or data in memory. Of several splits, the training rows are checked.
        text, label, image, id, group, time, sheet, encoding, questions: How to read it, as for `train`.
        write_questions: A file in which to write the questions, to edit and pass back as `questions`.
        base: The base that should read the texts. By default, the first of the starter bake-off.
    """

    def check_base(rows: list[Row]) -> dict[str, Any]:
        from zoo.training import preflight  # a table with errors is reported without torch

        return preflight.check_base(rows, None if base is None else str(base))

    source = as_source(table)
    columns = columns_among(locals())
    path = next(iter(in_memory.frames)) if (in_memory := source_named(source)) else Path(source)
    questions_out = Path(write_questions) if write_questions else None
    return cast(DataReport, check_table(path, columns or Columns(), questions_out, check_base))


@public
def build_data(
    data: StrPath,
    out: StrPath,
    *,
    split: str | None = None,
    source: StrPath | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
) -> dict[str, WrittenSplit]:
    """Build a dataset, and write its rows. The result has an entry for each split.

    Args:
        data: A dataset's name, a file, or a folder of splits.
        out: A `.jsonl` or `.jsonl.gz` file for one split, or a folder for them all.
        split: The only split to write.
        source: A local file or folder to read in place of the entry's source.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`.
    """
    from zoo.data.exporting import export

    return export(_name(data), Path(out), split, Path(source) if source else None, **column_keys(locals()))


@public
def decontaminate(
    data: StrPath,
    against: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    block: str | Sequence[str] = (),
    states_only: bool = False,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
) -> DropReport:
    """Drop the training rows that repeat text of an evaluation set.

    Args:
        data: The training rows: a dataset's name, a file or a folder.
        against: One or more evaluation sets, given in the same way.
        out: The JSON Lines file to write.
        block: The names of sources (families) to drop whole.
        states_only: Whether to leave instructions and options out of the comparison. A table's always are.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`.
    """
    from zoo.data.cleaning import decontaminate as texts

    return cast(
        DropReport,
        texts.decontaminate(
            _name(data), listed(against), Path(out), listed(block), states_only, **column_keys(locals())
        ),
    )


@public
def dedupe(
    data: StrPath,
    against: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
) -> DropReport:
    """Drop the rows or captions whose images are unreadable, or look like evaluation images.

    Args:
        data: The training rows or captions: a dataset's name, a file or a folder.
        against: One or more evaluation sets, given in the same way.
        out: The JSON Lines file to write.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`.
    """
    from zoo.data.cleaning import dedupe as images

    return cast(DropReport, images.dedupe(_name(data), listed(against), Path(out), **column_keys(locals())))


@public
def compose_data(
    data: Data,
    out: StrPath,
    *,
    rows: int = 3000,
    seed: int = 0,
    split: str | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
) -> BuiltLines:
    """Lay labelled photos side by side, and write rows that ask where things are and how many there are.

    Args:
        data: A dataset's name, a path, or data in memory. Its choices about one image say what each photo shows.
        out: The JSON Lines file to write. The pictures go in a folder beside it, whose name ends in `-images`.
        rows: How many rows to write. A picture gives up to three.
        seed: The seed of the draw of photos and wordings.
        split: Which split of a dataset. By default, its first.
        text, label, image, id, group, time, sheet, encoding, questions: How to read a table, as for `train`.
    """
    from zoo.data.composing import composed_rows

    source, path = as_source(data), Path(out)
    columns = columns_among(locals())
    if rows < 1:
        raise InputError(f"`rows` must be 1 or more; got {rows}")
    if path.is_dir():
        raise InputError(f"{path} is a folder; `out` takes a file")
    refuse_overwrite(path, data if isinstance(data, str | Path) else None)
    folder = path.absolute().with_name(path.name.removesuffix(".gz").removesuffix(".jsonl") + "-images")
    write_rows(path, composed := composed_rows(_one_split(source, columns, split), rows, folder, seed))
    return {"kind": "rows", "lines": len(composed), "skipped": {}, "out": str(path)}


@public
def build_vqa(
    *,
    questions: StrPath,
    annotations: StrPath,
    pairs: StrPath,
    images: StrPath,
    out: StrPath,
    max_rows: int = 11_600,
    seed: int = 0,
) -> BuiltLines:
    """Build image rows from VQAv2's complementary pairs.

    Args:
        questions, annotations, pairs: VQAv2's files of questions, of annotations and of complementary pairs.
        images: The folder of COCO's photos, such as `train2014`.
        out: The JSON Lines file to write.
        max_rows: The most rows. Each pair gives two.
        seed: The seed of the draw of photos and options.
    """
    from zoo.data.published.photos import check_output
    from zoo.data.published.vqa import vqa_rows

    out, images = Path(out), Path(images)
    check_output(out, images, Path(questions), Path(annotations), Path(pairs))
    rows, skipped = vqa_rows(Path(questions), Path(annotations), Path(pairs), images, max_rows, seed)
    write_rows(out, rows)
    return {"kind": "rows", "lines": len(rows), "skipped": skipped, "out": str(out)}


@public
def build_coco(
    annotations: StrPath, *, images: StrPath, out: StrPath, max_rows: int | None = None, seed: int = 0
) -> BuiltLines:
    """Build count and presence rows from COCO's instances, or a captions file from its captions.

    Args:
        annotations: `instances_train2014.json` or `captions_train2014.json`.
        images: The folder of COCO's photos, such as `train2014`.
        out: The JSON Lines file to write.
        max_rows: The most lines. By default, 4,400 rows or 80,000 captions.
        seed: The seed of the draw of photos and options.
    """
    from zoo.data.published.coco import coco_lines
    from zoo.data.published.photos import check_output

    annotations, images, out = Path(annotations), Path(images), Path(out)
    check_output(out, images, annotations)
    kind, lines, skipped = coco_lines(annotations, images, out.absolute().parent, max_rows, seed)
    write_json_lines(out, lines)
    return {"kind": kind, "lines": len(lines), "skipped": skipped, "out": str(out)}


def _name(data: StrPath) -> str:
    if not isinstance(data, str | Path):
        raise InputError(
            f"this works from file to file, so `data` is a name or a path; got a {type(data).__name__}"
        )
    return str(data)
