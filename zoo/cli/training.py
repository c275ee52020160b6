"""Commands that make models."""

from typing import Annotated, Any

import typer

from zoo.cli.common import (
    AsJson,
    DeviceOption,
    NameOption,
    Precision,
    Replace,
    emit,
    parse_settings,
    print_scores,
    print_table,
)
from zoo.markdown import number
from zoo.progress import duration

app = typer.Typer()

BaseOption = Annotated[str, typer.Option(help="A registry name, a Hub id or a folder.")]
DataOption = Annotated[
    str | None, typer.Option(help="A registry name, a file or a folder. By default, the recipe's.")
]
RecipeOption = Annotated[str, typer.Option(help="See `zoo list recipes`.")]
VisionOption = Annotated[str | None, typer.Option(help="See `zoo list vision`. By default, the base's own.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
]


@app.command()
def bakeoff(
    target: Annotated[
        str | None, typer.Argument(help="A registry name or a TOML file. By default, the starter.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Which of a file's bake-offs, or another name for the winner.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it all, and estimate time and memory.")
    ] = False,
    replace: Replace = False,
    device: DeviceOption = None,
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Train several arms on the same rows, pick a winner by a rule fixed beforehand, and package it."""
    from zoo import run_bakeoff

    result = emit(
        lambda: run_bakeoff(
            target, name=name, dry_run=dry_run, replace=replace, device=device, precision=precision
        ),
        as_json,
        _show_plan if dry_run else _show_bakeoff,
    )
    if result.get("failed") or result.get("verdict") == "none_eligible":
        raise typer.Exit(1)


def _show_plan(plan: dict[str, Any]) -> None:
    print(f"Bake-off {plan['name']}, on {plan['device']} in {plan['dtype']}. Nothing was trained.")
    print("Rows: " + ", ".join(f"{count:,} {split}" for split, count in plan["rows"].items()))
    print("Rule: {kind} on {metric}, against {incumbent}\n".format(**plan["rule"]))
    rows = []
    for name, arm in plan["arms"].items():
        sizes = [number(arm.get(key)) for key in ("layers", "rows", "steps")]
        runs, memory = f"{len(arm['to_train'])} of {len(arm['seeds'])}", arm.get("memory_bytes")
        cost = [duration(arm["seconds"]), f"{memory / 2**30:.1f} GB" if memory else "-"]
        rows.append([name, arm.get("base") or arm["candidate"], *sizes, runs, *cost])
    print_table(["arm", "base", "layers", "rows", "steps", "runs to train", "time", "memory"], rows)
    memory = plan["estimated_memory_bytes"] / 2**30
    print(f"\nEstimated: {duration(plan['estimated_seconds'])}, and {memory:.1f} GB of memory at most.")
    for split, count in plan["overlap"].items():
        print(f"{count} {split} rows overlap with earlier rows, and will be left out.")
    for warning in plan["warnings"]:
        print(warning)


def _show_bakeoff(result: dict[str, Any]) -> None:
    from zoo.bakeoff.report import findings, leaderboard

    print_table(*leaderboard(result))
    print("", *findings(result), f"Report: {result['report']}", sep="\n")
    if result["candidate"]:
        print(f'Use it: zoo.load("{result["candidate"]}"), or zoo decide {result["candidate"]}')


@app.command()
def train(
    base: BaseOption,
    name: NameOption,
    data: DataOption = None,
    recipe: RecipeOption = "quick",
    vision: VisionOption = None,
    layers: Annotated[int | None, typer.Option(help="Keep only the first layers.")] = None,
    seed: int = 0,
    settings: SetOption = None,
    replace: Replace = False,
    device: DeviceOption = None,
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Train, calibrate, test and package one model."""
    from zoo import train

    options: dict[str, Any] = {
        "recipe": recipe,
        "vision": vision,
        "layers": layers,
        "seed": seed,
        "set": parse_settings(settings),
        "replace": replace,
    }
    emit(lambda: train(base, data, name, device=device, precision=precision, **options), as_json, _show_run)


def _show_run(result: dict[str, Any]) -> None:
    from zoo.bakeoff.report import image_findings

    print_scores("rows", {split: result[split] for split in ("test", "unseen") if split in result})
    effort = result["training"]
    took = "Reused" if result["reused"] else f"Trained in {duration(effort['seconds'])}"
    print(f"\n{took}: {effort['steps']:,} steps, {effort['tokens']:,} tokens.")
    counts = "{rows:,} rows, {teacher_rows:,} with teacher targets, {anchor_rows:,} anchored"
    for stage in effort["stages"]:
        print(f"Stage {stage['name']}: {counts.format(**stage)}.")
    print(
        *image_findings(result["test"], result["text"]),
        *result["faults"],
        f'Packaged as {result["candidate"]}. Use it: zoo.load("{result["name"]}")',
        sep="\n",
    )
