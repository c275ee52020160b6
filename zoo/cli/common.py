"""Options and output that the commands share."""

import json
import sys
import tomllib
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from zoo.markdown import number
from zoo.plugins.errors import InputError

WEAKEST_CLASSES = 5

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1, ... By default, a GPU if there is one.")
]
Precision = Annotated[str, typer.Option(help="auto, fp32, bf16, fp16 or, for answering on a CPU, int8.")]
Runtime = Annotated[str, typer.Option(help="auto, torch, onnx, openvino, or a plugin's runtime.")]
Replace = Annotated[bool, typer.Option("--replace", help="Take the name from the model that has it.")]
RulesOption = Annotated[str, typer.Option(help="v1.5-style, v1.5, v1.6 or proxy.")]
ModelArgument = Annotated[
    str, typer.Argument(help="A registry name, a package folder or archive, a URL or a Hub id.")
]
DataArgument = Annotated[str, typer.Argument(help="A registry name, a file, or a folder of splits.")]
SeedOption = Annotated[int, typer.Option(help="Seeds the first weights and the order of the rows.")]
NameOption = Annotated[str, typer.Option(help="The name to load the new model by.")]


def emit(work: Callable[[], Any], as_json: bool, show: Callable[[Any], None]) -> Any:
    """Do the work and print its result. Whatever a library prints meanwhile goes to standard error."""
    with redirect_stdout(sys.stderr):
        result = work()
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        show(result)
    return result


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Plain columns: no cell is ever cut short, or read as markup."""
    lines = [list(header), *([" ".join(str(cell).split()) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for index, line in enumerate(lines):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        typer.secho("  ".join(cells).rstrip(), bold=index == 0)


def print_scores(title: str, named: dict[str, dict[str, Any]]) -> None:
    """Each set of rows on a line. Brackets hold the scores of always giving those rows' commonest label."""
    tags = ["micro_f1"] if any(scores["micro_f1"] is not None for scores in named.values()) else []
    compared, others = ("accuracy", "macro_f1", "nll"), (*tags, "min_recall", "brier", "ece", "coverage")
    rows = [
        [name, number(scores["n"])]
        + [f"{number(scores[key])} ({number(scores['commonest'][key])})" for key in compared]
        + [number(scores[key]) for key in others]
        for name, scores in named.items()
    ]
    print_table([title, "n", *compared, *others], rows)
    print("In brackets: always giving the answer that is commonest in these rows.")


def print_metrics(result: dict[str, Any]) -> None:
    from zoo.bakeoff.report import image_findings
    from zoo.scoring.decision_index import index_findings

    families = result["by_family"]
    print_scores("family", {**(families if len(families) > 1 else {}), "(all)": result})
    classes = sorted(
        (recall, -scores["support"][name], f"{family}: {name}" if len(families) > 1 else name)
        for family, scores in families.items()
        for name, recall in scores["recall"].items()
    )
    weakest = (f"{name} {recall:.3f} of {-rows:,}" for recall, rows, name in classes[:WEAKEST_CLASSES])
    competence = ", ".join(f"{kind} {value:.1f}" for kind, value in result["competence"].items())
    print(
        f"\nLowest recall: {'; '.join(weakest)}.",
        f"Benchmark scores, where 0 is picking options at random, not the commonest. Rules {result['rules']}. "
        f"Intelligence: {number(result['intelligence'], 1)}. Competence: {competence}.",
        f"Capability, an estimate: {number(result['capability'], 1)}. Yes/no answers in the band: {result['band']}.",
        *image_findings(result),
        *index_findings(result),
        sep="\n",
    )


def parse_settings(pairs: Sequence[str] | None) -> dict[str, Any]:
    """`KEY=VALUE` or `STAGE.KEY=VALUE`. A value is TOML, or else plain text."""
    settings: dict[str, Any] = {}
    for pair in pairs or ():
        path, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE; got {pair!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        stage, _, key = path.rpartition(".")
        (settings.setdefault(stage, {}) if stage else settings)[key] = value
    return settings
