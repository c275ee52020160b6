"""`zoo bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import zoo
from zoo.cli.columns import column_options
from zoo.cli.common import AsJson, DeviceOption, Precision, Runtime, emit, print_table
from zoo.markdown import number
from zoo.plugins.errors import CheckError

app = typer.Typer()


@app.command()
@column_options(after="data")
def bench(
    base: Annotated[
        list[str] | None, typer.Option(help="May be repeated. By default, the starter bake-off's last.")
    ] = None,
    parts: Annotated[
        str, typer.Option(help="Of inference, training, serving, starting and runtimes.")
    ] = "inference,training",
    random: Annotated[
        bool,
        typer.Option("--random", help="Give the large bases random weights, and download nothing for them."),
    ] = False,
    layers: Annotated[
        int | None,
        typer.Option(min=1, help="Also time a cut to this depth, and training on `compact` prompts."),
    ] = None,
    data: Annotated[str, typer.Option(help="The rows that training is timed on.")] = "starter",
    rows_per_step: Annotated[int | None, typer.Option(min=1, help="By default 32, or 320 on a GPU.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each workload is timed.")] = 3,
    peer: Annotated[bool, typer.Option(help="Time strands-decider too, if it is installed.")] = True,
    peer_source: Annotated[
        Path | None, typer.Option(help="Its unpacked source distribution, which holds its trainer.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also show where the time goes.")] = False,
    device: DeviceOption = None,
    precision: Precision = "auto",
    runtime: Runtime = "auto",
    as_json: AsJson = False,
    **columns: Any,
) -> None:
    """Time inference, training, serving and start-up, beside strands-decider."""
    options: dict[str, Any] = {
        "random": random,
        "layers": layers,
        "data": data,
        "rows_per_step": rows_per_step,
        **columns,
    }
    options |= {
        "rounds": rounds,
        "peer": peer,
        "peer_source": peer_source,
        "profile": profile,
        "runtime": runtime,
    }
    wanted = [part.strip().lower() for part in parts.split(",")]
    result = emit(
        lambda: zoo.run_bench(base=base, parts=wanted, device=device, precision=precision, **options),
        as_json,
        _show,
    )
    if result["failures"]:
        raise CheckError("; ".join(result["failures"]))


def _show(result: dict[str, Any]) -> None:
    print("On {device} in {dtype}; matrix products run at {matmul_gflops:,.0f} GFLOP/s".format(**result))
    shows = {"inference": _inference, "training": _training, "serving": _serving, "starting": _starting}
    shows |= {"runtimes": _runtimes}
    for name, measured in result["bases"].items():
        print(
            f"\n{name}" + ", with random weights" * measured["random"],
            *filter(None, [measured["kernels"]]),
            sep="\n",
        )
        if measured["peer_absent"]:
            print(f"The peer was not timed: {measured['peer_absent']}.")
        for part, show in shows.items():
            if part in measured:
                print()
                show(measured[part])
    for side, measured in result["inference_speedup"].items():
        print(
            "\nInference, peer / {}: geometric mean {geometric_mean:.2f}, worst {worst:.2f}".format(
                side, **measured
            )
        )


def _shares(profile: dict[str, float]) -> str:
    return ", ".join(f"{kind} {share:.0%}" for kind, share in profile.items())


def _inference(result: dict[str, Any]) -> None:
    rows = [
        [
            *(name, side, measured["tokens"] if side == "zoo" else "", f"{ms:,.1f}"),
            number(measured.get("speedup", {}).get(side), 2),
            number(measured["gain"].get(side), 2),
            number(measured["share_of_matmul"].get(side), 2),
            number(measured.get("largest_difference", {}).get(side), 4),
        ]
        for name, measured in result["workloads"].items()
        for side, ms in measured["ms"].items()
    ]
    header = [
        "inference",
        "side",
        "tokens",
        "ms",
        "peer / it",
        "zoo / it",
        "of matmul rate",
        "differs from peer by",
    ]
    print_table(header, rows)
    print("Runtimes:", "; ".join(f"{side} in {runtime}" for side, runtime in result["runtimes"].items()))
    for name, measured in result["workloads"].items():
        for side, profile in measured.get("profiles", {}).items():
            print(f"Profile of {name}, {side}: {_shares(profile)}")
    for side, memory in result["memory"].items():
        if memory:
            print(
                "Memory of {}: {loaded_mb:,.0f} MB loaded, {peak_mb:,.0f} MB at most".format(side, **memory)
            )


def _training(result: dict[str, Any]) -> None:
    rows = [
        [
            side,
            f"{measured['rows_a_second']:.2f}",
            f"{measured['tokens_a_second']:,.0f}",
            number((measured["memory"] or {}).get("peak_mb"), 0),
            number(measured["gpu_peak_mb"], 0),
        ]
        for side, measured in result["sides"].items()
    ]
    print_table(["training", "rows/s", "tokens/s", "peak MB", "on the GPU"], rows)
    facts = [
        f"{result['share_of_matmul']:.0%} of the matmul rate",
        "compiled" if result["compiled"] else "not compiled",
    ]
    facts += [f"{result['mfu']:.0%} MFU"] if result["mfu"] else []
    facts += [f"{result['speedup']:.2f}x the peer"] if result["speedup"] else []
    print("zoo:", ", ".join(facts))
    if profile := result["sides"]["zoo"].get("profile"):
        print(f"Profile: {_shares(profile)}")


def _serving(result: dict[str, Any]) -> None:
    rates = result["requests_a_second"]
    row = [*(f"{rate:.2f}" for rate in rates.values()), number(result["speedup"], 2)]
    row += [number(result[key], 2) for key in ("share_of_decide_many", "share_of_matmul")]
    print_table(
        ["serving", *rates, "zoo / peer", "zoo / decide_many", "of matmul rate"], [["requests/s", *row]]
    )


def _starting(result: dict[str, Any]) -> None:
    rows = [
        [name, *(f"{value:.2f}" for value in measured["seconds"].values()), number(measured["speedup"], 2)]
        for name, measured in result.items()
    ]
    print_table(["starting, seconds", *result["first answer"]["seconds"], "peer / zoo"], rows)


def _runtimes(result: dict[str, Any]) -> None:
    lengths = result["lengths"].values()
    rows = [
        [side, *(f"{found['ms'][side]:,.2f}" for found in lengths), number(gain, 2)]
        for side, gain in result["gain"].items()
    ]
    rows += [
        [f"zoo / goal, {dtype}", *(number(found["of_goal"][dtype], 2) for found in lengths), ""]
        for dtype in next(iter(lengths))["of_goal"]
    ]
    print_table(["ms, by tokens", *map(str, result["lengths"]), "torch / it"], rows)
