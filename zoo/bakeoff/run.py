"""`zoo bakeoff`: from a command's arguments to a plan, which a `Contest` then runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Literal, cast, overload

from zoo.bakeoff.contest import run_plan
from zoo.bakeoff.estimate import dry_run as estimate
from zoo.bakeoff.from_table import arms_of, plan_from_table
from zoo.bakeoff.plan import Plan
from zoo.bakeoff.race import Clock, run_race
from zoo.bakeoff.shortlist import DEFAULT_TIME_LIMIT, shortlisted
from zoo.data.arguments import ColumnName, ColumnNames, StrPath, columns_among, listed, public
from zoo.data.tables.frames import Data, as_source, source_named
from zoo.data.tables.reading import format_of, is_spreadsheet
from zoo.execution.scheduler import choose_executor, scheduling
from zoo.model.torsos import loading_once
from zoo.packages.model_store import check_name_for_bakeoff
from zoo.plugins import InputError
from zoo.registry import read_registry
from zoo.registry.schema import check_name
from zoo.results import BakeoffResult, DryRunResult
from zoo.signals import orderly_sigterm
from zoo.training.distributed import refuse_launcher


@overload
def run_bakeoff(
    target: Data | None = None,
    *,
    name: str | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    base: StrPath | Sequence[StrPath] | None = None,
    vision: str | None = None,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    rule: Mapping[str, Any] | None = None,
    test: Data | None = None,
    recipe: str | None = None,
    seeds: Sequence[int] | None = None,
    set: Mapping[str, Any] | None = None,
    folds: int | None = None,
    accuracy: float | None = None,
    untrained: bool = False,
    time_limit: float | None = None,
    dry_run: Literal[False] = False,
    replace: bool = False,
    executor: str = "local",
    device: str | None = None,
    precision: str = "auto",
) -> BakeoffResult: ...
@overload
def run_bakeoff(target: Data | None = None, *, dry_run: Literal[True], **keys: Any) -> DryRunResult: ...
@public  # type: ignore[misc]  # the keywords of a dry run are those above
def run_bakeoff(
    target: Data | None = None,
    *,
    name: str | None = None,
    text: ColumnNames | None = None,
    label: ColumnNames | None = None,
    image: ColumnNames | None = None,
    id: ColumnName | None = None,
    group: ColumnName | None = None,
    time: ColumnName | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    questions: StrPath | None = None,
    base: StrPath | Sequence[StrPath] | None = None,
    vision: str | None = None,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    rule: Mapping[str, Any] | None = None,
    test: Data | None = None,
    recipe: str | None = None,
    seeds: Sequence[int] | None = None,
    set: Mapping[str, Any] | None = None,
    folds: int | None = None,
    accuracy: float | None = None,
    untrained: bool = False,
    time_limit: float | None = None,
    dry_run: bool = False,
    replace: bool = False,
    executor: str = "local",
    device: str | None = None,
    precision: str = "auto",
) -> BakeoffResult | DryRunResult:
    """Train several arms on the same rows, pick a winner by a rule fixed beforehand, and package it.

    For a table with no `base` and no `arms`, the registry's bases are ranked, and the best of them race.

    Args:
        target: A table, as a path or in memory; or a bake-off, as a registry name or a TOML file. With `base` or
            `arms` it is always the data, and may be a dataset's name. By default, the starter bake-off.
        name: The name to load the winner by. It also picks one of a file's several bake-offs.
        text: A table's text columns, which the model reads.
        label: Its label columns, each of which becomes a question.
        image, id, group, time: Its columns of images, of row ids, of values that mark related rows, and of dates.
        sheet, encoding: The sheet of a workbook, and the encoding of a text file.
        questions: A questions file to read the labels by.
        base: One base or several, each of which becomes an arm.
        vision: The vision adapter of each `base`.
        arms: In place of `base`, each arm's name with its keys, such as `{"short": {"base": ..., "layers": 3}}`.
            The keys are those of an arm in a TOML file.
        rule: How the winner is picked, such as `{"metric": "macro_f1"}`, with the keys of a rule in a TOML file.
        test: Separate test rows, as a path or in memory.
        recipe: How to train. By default, `classify` for a table, and else `quick`.
        seeds: Each arm is trained once with each of these.
        set: Recipe keys to override in every arm, such as `{"lr": 1e-4}`.
        folds: The number of folds to cross-validate in, or 0 for none. By default, 3 for a small table.
        accuracy: The accuracy that is wanted of answers which need no review. By default, 0.95.
        untrained: Whether to score each base untrained as well, as a baseline.
        time_limit: The seconds to end within, downloads apart. When the bases are picked for you, 300 by default.
        dry_run: Whether only to check it all and estimate time and memory, which gives a `DryRunResult`.
        replace: Whether to take the name from a model that no bake-off of this name made.
        executor: `local`, which keeps a worker on each device; or `ray`, which uses the cluster at `RAY_ADDRESS`
            or else starts one.
        device: `cpu`, `cuda:1`, or several with commas between. By default, every GPU.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
    """
    started = monotonic()
    refuse_launcher("zoo bakeoff")
    source, test_source = (None if data is None else as_source(data) for data in (target, test))
    keys: dict[str, Any] = {"test": test_source, "rule": rule, "recipe": recipe, "seeds": seeds, "set": set}
    keys |= {"folds": folds, "accuracy": accuracy, "untrained": untrained or None, "time_limit": time_limit}
    given = {key: value for key, value in keys.items() if value is not None}
    name, bases = name and check_name(name), listed(base)
    named = columns_among(locals())
    if arms is not None and (bases or vision or not source or source.lower().endswith(".toml")):
        raise InputError("`arms` goes with data, in place of `base`, `vision` and a TOML file")
    is_table = bool(source and (bases or arms is not None or _is_table(source, bool(named))))
    if not is_table and (bases or vision):
        raise InputError("--base and --vision go with a table: zoo bakeoff TABLE --text COLS --label COLS")
    picks_bases = is_table and not bases and arms is None
    if picks_bases and (vision or (named and named.image)):
        raise InputError("bases are picked for text alone; for images, give --base and --vision")
    if picks_bases:
        given.setdefault("time_limit", DEFAULT_TIME_LIMIT)
    plan_of = partial(plan_from_table, source or "", name, named, given)
    if is_table:
        # Until the bases are ranked, any one serves as the arm of the plan that reads the table.
        plan = plan_of(arms_of(bases or [read_registry().default_base], vision) if arms is None else arms)
    else:
        plan = Plan.find(source, name, **given, **(named.dump() if named else {}))
    check_name_for_bakeoff(plan.name, plan.registry, replace)
    workers, chosen = choose_executor(executor, device, precision)
    clock = Clock(plan.entry.time_limit, started) if plan.entry.time_limit else None
    with orderly_sigterm(), loading_once():
        if clock and picks_bases:
            plan = shortlisted(plan, plan_of, chosen, clock, dry_run)
        if dry_run:
            return cast(DryRunResult, estimate(plan, chosen))
        with scheduling(workers) as scheduler:
            if clock:
                return cast(BakeoffResult, run_race(plan, chosen, replace, scheduler, clock))
            return cast(BakeoffResult, run_plan(plan, chosen, replace, scheduler))


def _is_table(source: str, has_columns: bool) -> bool:
    path = Path(source)
    return bool(
        source_named(source) or format_of(path) or is_spreadsheet(path) or (has_columns and path.is_dir())
    )
