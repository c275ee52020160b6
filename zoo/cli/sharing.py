"""Commands that move and check packages."""

from pathlib import Path
from typing import Annotated, Any

import typer

from zoo.cli.common import (
    AsJson,
    DeviceOption,
    ModelArgument,
    Precision,
    emit,
)
from zoo.plugins.errors import CheckError, DamageError

app = typer.Typer()


@app.command()
def pack(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(help="An archive if it ends in .tar, else a folder.")],
    as_json: AsJson = False,
) -> None:
    """Copy a model out as a package."""
    from zoo.packages.archive import export
    from zoo.packages.loading import find_model

    def work() -> dict[str, Any]:
        found = find_model(model)
        export(found.folder, out)
        return {"candidate": found.reference, "path": str(out)}

    emit(work, as_json, lambda result: print("Wrote {candidate} to {path}".format(**result)))


@app.command()
def verify(
    model: ModelArgument, device: DeviceOption = None, precision: Precision = "auto", as_json: AsJson = False
) -> None:
    """Check a package's sums, and replay its stored requests."""
    from zoo.packages.loading import find_model
    from zoo.packages.probes import replay_probes

    def work() -> dict[str, Any]:
        try:
            found = find_model(model)
            return {
                "candidate": found.reference,
                **replay_probes(found.folder, found.scorer(device, precision).decider),
            }
        except DamageError as error:
            raise CheckError(str(error)) from None

    summary = (
        "{candidate} is whole: its sums match, and {probes} probes agree within {largest_difference:.1g}"
    )
    emit(work, as_json, lambda result: print(summary.format(**result)))
