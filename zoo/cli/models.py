"""Commands that use a model."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from zoo.cli.columns import column_options
from zoo.cli.common import (
    AsJson,
    DataArgument,
    DeviceOption,
    ModelArgument,
    Precision,
    RulesOption,
    Runtime,
    emit,
    print_metrics,
)
from zoo.plugins.errors import InputError

app = typer.Typer()


@app.command()
@column_options(after="out", without=["label", "id", "group", "time"])
def decide(
    model: ModelArgument,
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A table, a folder of texts or photos, or requests, one a line. By default, standard input."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write here, not to standard output.")] = None,
    device: DeviceOption = None,
    precision: Precision = "auto",
    runtime: Runtime = "auto",
    **columns: Any,
) -> None:
    """Score a table, or answer JSON Lines requests, in order. A bad row or request gets an `error`."""
    from zoo.data.content import open_binary, open_output
    from zoo.data.datasets import columns_given
    from zoo.files import refuse_overwrite, take_standard_input

    refuse_overwrite(out, file, columns["questions"])
    named = columns_given(**columns)
    file = None if str(file) == "-" else file
    if named and not file:
        raise InputError("a table must be given as a file, whose name tells its format")
    with ExitStack() as stack:
        if file and not file.is_dir():
            source, name = stack.enter_context(open_binary(file)), str(file)
        elif not file:
            source, name = take_standard_input(), "standard input"
        from zoo import load
        from zoo.inference.streaming import answer_lines, as_lines
        from zoo.inference.tables import decide_file, is_table

        decider = load(model, device=device, precision=precision, runtime=runtime)
        decider.begin_job(file.stat().st_size if file and file.is_file() else 0)
        if file and is_table(file, decider.spec, named):
            counts = decide_file(decider, file, out, named)
            if counts["refused"]:
                raise InputError(
                    "{refused:,} of {rows:,} rows have an error cell; all others were scored".format(**counts)
                )
            return
        sink: IO[bytes] = sys.stdout.buffer
        if out:
            sink = stack.enter_context(open_output(out))
        refused = answer_lines(decider, as_lines(file, source), name, sink)
    if refused:
        raise InputError(f"{refused} requests were refused; all others were answered")


@app.command("eval")
@column_options(after="include_trained", without=["time"])
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    rules: RulesOption = "v1.5-style",
    predictions: Annotated[Path | None, typer.Option(help="Save each row's probabilities here.")] = None,
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Count rows that it trained on.")
    ] = False,
    device: DeviceOption = None,
    precision: Precision = "auto",
    runtime: Runtime = "auto",
    as_json: AsJson = False,
    **columns: Any,
) -> None:
    """Measure a model, or any system at a /v1/systemone URL, on labelled rows."""
    from zoo import evaluate

    options: dict[str, Any] = {"rules": rules, "predictions": predictions, "include_trained": include_trained}
    emit(
        lambda: evaluate(
            model, data, device=device, precision=precision, runtime=runtime, **options, **columns
        ),
        as_json,
        print_metrics,
    )


@app.command()
def metrics(
    predictions: Annotated[Path, typer.Argument(help="A file such as `zoo eval --predictions` writes.")],
    rules: RulesOption = "v1.5-style",
    as_json: AsJson = False,
) -> None:
    """Measure saved predictions, with no model."""
    from zoo import metrics

    emit(lambda: metrics(predictions, rules=rules), as_json, print_metrics)
