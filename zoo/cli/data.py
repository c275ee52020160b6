"""`zoo data`: looking at, building and cleaning rows."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import zoo
from zoo.cli.columns import column_options
from zoo.cli.common import AsJson, DataArgument, emit, print_table

app = typer.Typer(help="Look at, build and clean labelled rows.", no_args_is_help=True)

OutFile = Annotated[Path, typer.Option(help="The JSON Lines file to write.")]
Against = Annotated[list[str], typer.Option(help="One or more evaluation sets: names, files or folders.")]
Images = Annotated[Path, typer.Option(help="The folder of COCO's photos, such as train2014.")]
Seed = Annotated[int, typer.Option(help="Seeds the draw of photos and options.")]


class SeveralSuites(TyperCommand):
    """Reads `--against a b`, as a shell expands a pattern, as `--against a --against b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt: list[str] = []
        for word in args:
            is_another = spelt[-2:-1] == ["--against"] and not word.startswith("-")
            spelt += ["--against", word] if is_another else [word]
        return super().parse_args(ctx, spelt)


@app.command()
@column_options(after="split")
def show(
    data: DataArgument,
    split: Annotated[
        str | None, typer.Option(help="Only this split of a dataset. By default, its first.")
    ] = None,
    **columns: Any,
) -> None:
    """Print the rows as they are understood, one JSON row a line."""
    from zoo.data.content import json_line

    for row in zoo.show_data(data, split=split, **columns):
        sys.stdout.buffer.write(json_line(row).encode())


@app.command()
@column_options(after="table")
def check(
    table: Annotated[Path, typer.Argument(help="A table, or a folder with a folder for each class.")],
    write_questions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the questions here, to edit and pass back.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(help="The base that should read the texts. By default, a bake-off's first.")
    ] = None,
    as_json: AsJson = False,
    **columns: Any,
) -> None:
    """Show a table's classes, blanks, repeats, conflicts and rare classes, and whether a base can read it."""
    from zoo.data.tables.checking import findings

    report = emit(
        lambda: zoo.check_data(table, write_questions=write_questions, base=base, **columns),
        as_json,
        lambda report: print(*findings(report), sep="\n"),
    )
    if report["errors"] or (base and report["base"]["refused"]):
        raise typer.Exit(1)


@app.command()
@column_options(after="source")
def build(
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="A .jsonl or .jsonl.gz file, or a folder for all the splits.")],
    split: Annotated[str | None, typer.Option(help="Only this split.")] = None,
    source: Annotated[
        Path | None, typer.Option(help="A local file or folder to read in place of the entry's source.")
    ] = None,
    as_json: AsJson = False,
    **columns: Any,
) -> None:
    """Build a dataset, and write its rows."""

    def show_splits(splits: dict[str, Any]) -> None:
        print_table(["split", "rows", "file"], ([name, *split.values()] for name, split in splits.items()))

    emit(lambda: zoo.build_data(data, out, split=split, source=source, **columns), as_json, show_splits)


def _print_drops(report: dict[str, Any]) -> None:
    reasons = list(report["dropped"])
    named = {name: counts for name, counts in report["by_source"].items() if counts["dropped"]}
    print_table(
        ["source", "rows", "kept", *reasons],
        (
            [name, counts["rows"], counts["kept"], *(counts["dropped"].get(reason, 0) for reason in reasons)]
            for name, counts in [*named.items(), ("(all)", report)]
        ),
    )
    if kept := sum(not pair["dropped"] for pair in report.get("pairs", ())):
        print(f"\nPairs of images that are alike but were kept: {kept}. The report lists them.")
    print(f"\nWrote {report['out']} and {report['report']}")


@app.command(cls=SeveralSuites)
@column_options(after="states_only")
def decontaminate(
    data: DataArgument,
    against: Against,
    out: OutFile,
    block: Annotated[
        list[str] | None, typer.Option(help="Drop the source (the family) of this name. Repeatable.")
    ] = None,
    states_only: Annotated[
        bool, typer.Option("--states-only", help="Do not compare instructions and options.")
    ] = False,
    as_json: AsJson = False,
    **columns: Any,
) -> None:
    """Drop the training rows that repeat text of an evaluation suite."""
    emit(
        lambda: zoo.decontaminate(data, against, out, block=block or (), states_only=states_only, **columns),
        as_json,
        _print_drops,
    )


@app.command(cls=SeveralSuites)
@column_options(after="out")
def dedupe(
    data: DataArgument, against: Against, out: OutFile, as_json: AsJson = False, **columns: Any
) -> None:
    """Drop the rows or captions whose images are unreadable, or look like evaluation images."""
    emit(lambda: zoo.dedupe(data, against, out, **columns), as_json, _print_drops)


def _print_written(result: dict[str, Any]) -> None:
    print(f"Wrote {result['lines']:,} {result['kind']} to {result['out']}")
    for reason, count in result["skipped"].items():
        print(f"Skipped, {reason.replace('_', ' ')}: {count:,}")


@app.command()
@column_options(after="split")
def compose(
    data: DataArgument,
    out: OutFile,
    rows: Annotated[int, typer.Option(min=1, help="A picture gives up to three rows.")] = 3000,
    seed: Seed = 0,
    split: Annotated[str | None, typer.Option(help="The split of a dataset. By default, its first.")] = None,
    as_json: AsJson = False,
    **columns: Any,
) -> None:
    """Lay labelled photos side by side, and write rows that ask where things are and how many there are."""
    emit(
        lambda: zoo.compose_data(data, out, rows=rows, seed=seed, split=split, **columns),
        as_json,
        _print_written,
    )


@app.command()
def vqa(
    questions: Annotated[Path, typer.Option(help="v2_OpenEnded_mscoco_train2014_questions.json")],
    annotations: Annotated[Path, typer.Option(help="v2_mscoco_train2014_annotations.json")],
    pairs: Annotated[Path, typer.Option(help="v2_mscoco_train2014_complementary_pairs.json")],
    images: Images,
    out: OutFile,
    max_rows: Annotated[int, typer.Option(min=2, help="Each pair gives two rows.")] = 11_600,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Build image rows from VQAv2's complementary pairs."""
    files = {"questions": questions, "annotations": annotations, "pairs": pairs, "images": images, "out": out}
    emit(lambda: zoo.build_vqa(**files, max_rows=max_rows, seed=seed), as_json, _print_written)


@app.command()
def coco(
    annotations: Annotated[Path, typer.Argument(help="instances_train2014.json or captions_train2014.json")],
    images: Images,
    out: OutFile,
    max_rows: Annotated[
        int | None, typer.Option(min=1, help="By default, 4,400 rows or 80,000 captions.")
    ] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Build count and presence rows from COCO's instances, or a captions file from its captions."""
    emit(
        lambda: zoo.build_coco(annotations, images=images, out=out, max_rows=max_rows, seed=seed),
        as_json,
        _print_written,
    )
