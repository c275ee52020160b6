"""Commands about this machine."""

from typing import Annotated, Any

import typer

from zoo.cli.common import AsJson, DeviceOption, Precision, emit, print_table
from zoo.markdown import number

app = typer.Typer()


@app.command()
def bench(
    base: Annotated[str | None, typer.Option(help="By default, the starter bake-off's last.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each workload is timed.")] = 3,
    device: DeviceOption = None,
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Time inference and training, beside strands-decider if it is installed."""
    from zoo.bench.run import bench

    emit(
        lambda: bench(base, layers=layers, rounds=rounds, device=device, precision=precision), as_json, _show
    )


def _show(result: dict[str, Any]) -> None:
    print(
        "{base}, {layers} layers, on {device} in {dtype}; matrix products run at {matmul_gflops:,.0f} GFLOP/s\n".format(
            **result
        )
    )
    sides = list(next(iter(result["inference"].values()))["ms"])
    rows = []
    for name, own in result["inference"].items():
        times = [f"{own['ms'][side]:,.0f}" for side in sides]
        share, difference = f"{own['share_of_matmul']:.0%}", number(own.get("largest_difference"), 4)
        rows.append([name, own["tokens"], *times, number(own["speedup"], 2), share, difference])
    print_table(
        ["inference, ms", "tokens", *sides, "peer / zoo", "of matmul rate", "answers differ by"], rows
    )
    print(
        f"The peer was not timed: {result['peer_absent']}."
        if result["peer_absent"]
        else f"Geometric mean: {result['speedup']:.2f}x",
        end="\n\n",
    )
    rows = [
        [
            name,
            f"{own['rows_a_second']:.1f}",
            f"{own['tokens_a_second']:,.0f}",
            f"{own['share_of_matmul']:.0%}",
        ]
        for name, own in result["training"].items()
    ]
    print_table(["training", "rows/s", "tokens/s", "of matmul rate"], rows)
