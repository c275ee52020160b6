"""A bake-off's result as tables, and as a report file with its JSON beside it."""

from pathlib import Path
from typing import Any

from zoo.bakeoff.evidence import Evidence
from zoo.files import home, replacing, write_json
from zoo.markdown import number, table, text
from zoo.progress import duration
from zoo.scoring.metrics import HIGHER_IS_BETTER

Result = dict[str, Any]
Table = tuple[list[str], list[list[Any]]]


def interval(own: dict[str, Any] | None) -> str:
    if not own or own["delta"] is None or own["low"] == own["high"] == 0:
        return "-"
    ends = "" if own["low"] is None else f" ({own['low']:+.3f}, {own['high']:+.3f})"
    return f"{own['delta']:+.3f}{ends}"


def _merit(result: Result, scores: dict[str, Any]) -> float:
    value = scores[result["metric"]]
    return float("-inf") if value is None else value if result["metric"] in HIGHER_IS_BETTER else -value


def _ranked(result: Result) -> list[tuple[str, Result]]:
    return sorted(result["arms"].items(), key=lambda item: -_merit(result, item[1]["mean"]["selection"]))


def leaderboard(result: Result) -> Table:
    metric, rows = result["metric"], []
    header = ["arm", f"selection {metric}", f"vs {result['rule']['incumbent']}", "test acc", "test ECE", "ms"]

    def line(name: str, scores: Result, against: str, latency: float | None) -> list[Any]:
        figures = [number(scores["test"][key]) for key in ("accuracy", "ece")]
        return [name, number(scores["selection"][metric]), against, *figures, number(latency, 1)]

    for name, arm in _ranked(result):
        mark = " (winner)" if name == result["winner"] else ""
        rows.append(line(name + mark, arm["mean"], interval(arm["vs_incumbent"]), arm["latency_ms"]))
    rows += [line(f"baseline: {name}", scores, "-", None) for name, scores in result["baselines"].items()]
    return header, rows


def image_findings(scores: Result, text_scores: Result | None = None) -> list[str]:
    found = []
    if "blind_confidence" in scores:
        figures = (
            f"{key.replace('_', ' ')} {number(scores[key])}" for key in ("group_accuracy", "blind_confidence")
        )
        found.append(f"With images: {', '.join(figures)}.")
    for name in ("naturalbench", "pope"):
        if name in scores:
            found.append(
                f"{name}: " + ", ".join(f"{key} {number(value)}" for key, value in scores[name].items())
            )
    if text_scores and text_scores["n"]:
        before, after = (number(text_scores[when]["accuracy"]) for when in ("before", "after"))
        found.append(
            f"Text accuracy on {text_scores['n']} rows: {before} before the image stage, {after} after."
        )
    elif text_scores:
        found.append(
            "What the image stage cost on text is unknown: the data and `replay` hold no spare text rows."
        )
    return found


def findings(result: Result) -> list[str]:
    """What a reader must know besides the leaderboard, the most important first."""
    found = []
    best = _merit(result, _ranked(result)[0][1]["mean"]["selection"])
    for name, scores in result["baselines"].items():
        if _merit(result, scores["selection"]) >= best:
            found.append(
                f"No arm beats the {name} baseline: on these rows the models have learned nothing useful."
            )
    found.append(f"Verdict: {result['verdict']}. {result['summary']}")
    found += [f"{arm} failed: {cause}" for arm, cause in result["failed"].items()]
    for name, arm in _ranked(result):
        for metric, bar in arm["bars"].items():
            if not bar["met"]:
                found.append(f"{name} missed the bar {metric} {bar['bar']}, with {number(bar['value'])}.")
        if refused := 1 - arm["mean"]["test"]["coverage"]:
            found.append(
                f"{refused:.1%} of test rows were refused by {name}, as too long, and count as wrong."
            )
        run = arm["runs"][0]
        found += [f"{name}, first run: {line}" for line in image_findings(run["test"], run["text"])]
        if "unseen_drop" in arm:
            test, unseen = (number(arm["mean"][split]["accuracy"]) for split in ("test", "unseen"))
            found.append(f"{name}: accuracy goes from {test} on test rows to {unseen} on unseen families.")
    found += [
        f"{n} {split} rows overlapped with earlier rows, and were left out."
        for split, n in result["overlap"].items()
    ]
    if run := result["packaged"]:
        seed = "" if run["seed"] is None else f" (seed {run['seed']}, the median)"
        scores = ", ".join(f"{key} {number(run['test'][key])}" for key in ("accuracy", "nll", "ece"))
        found += [f"The packaged model{seed} scores {scores} on test rows.", *run["faults"]]
    return [*found, *result["warnings"], f"{result['rule_statement']} SHA-256 {result['rule_sha256'][:16]}."]


def _runs(result: Result) -> Table:
    keys, metric = ("accuracy", "nll", "brier", "ece", "intelligence", "band"), result["metric"]
    rows = [
        [run["candidate"], number(run["selection"][metric]), *(number(run["test"][key]) for key in keys)]
        for _, arm in _ranked(result)
        for run in arm["runs"]
    ]
    return ["run", f"selection {metric}", *(f"test {key}" for key in keys)], rows


def _effort(result: Result) -> Table:
    keys, rows = ("parameters", "rows", "steps", "tokens", "teacher_rows", "anchor_rows", "too_long"), []
    for name, arm in _ranked(result):
        if effort := arm["runs"][0]["training"]:
            overrides = ", ".join(f"{key}={value}" for key, value in arm["overrides"].items()) or "-"
            figures = [*(number(effort[key]) for key in keys), duration(effort["seconds"])]
            rows.append([name, arm["base"], arm["layers"], arm["recipe"], overrides, *figures])
    return [
        "arm",
        "base",
        "layers",
        "recipe",
        "overrides",
        *(key.replace("_", " ") for key in keys),
        "time",
    ], rows


def _held_out(result: Result) -> Table:
    rows = [
        [name, interval(arm["test_vs_incumbent"])]
        + [number(arm.get("unseen_drop", {}).get(key)) for key in ("accuracy", "intelligence")]
        + [" to ".join(number(end, 1) for end in arm.get("capability_range", ())) or "-"]
        for name, arm in _ranked(result)
    ]
    drops = ["accuracy drop on unseen", "Intelligence drop on unseen"]
    return ["arm", f"test {result['metric']} vs incumbent", *drops, "Capability (an estimate)"], rows


def markdown(result: Result) -> str:
    rule = {**result["rule"], "sha256": result["rule_sha256"]}
    rows = ", ".join(f"{count:,} {split}" for split, count in result["rows"].items())
    unseen = (
        ""
        if "unseen" in result["rows"]
        else " No `unseen` rows were given, so the drop on other tasks is unknown."
    )
    sections = [
        f"# Bake-off {text(result['name'])}",
        "\n".join(f"- {text(finding)}" for finding in findings(result)),
        "## Leaderboard",
        f"Means over seeds, under the rules `{result['rules']}`. Rows: {rows}. The 95% intervals cover clusters of "
        f"rows and seeds, for all challengers together. Latency is for one request, on {result['device']}.",
        table(*leaderboard(result)),
        *("## Runs", "Load any of these by its name.", table(*_runs(result))),
        *("## Held out", f"None of this chose the winner.{unseen}", table(*_held_out(result))),
        *("## Training", "For one seed. Arms get equal data, not equal compute.", table(*_effort(result))),
        *("## Rule", table(["key", "value"], list(rule.items()))),
    ]
    return "\n\n".join(sections) + "\n"


def write_report(result: Result, evidence: Evidence | None = None) -> Path:
    path = home() / "reports" / f"{result['name']}-{result['rule_sha256'][:8]}" / "report.md"
    with replacing(path) as temporary:
        temporary.write_text(markdown(result), encoding="utf-8")
    write_json(path.with_suffix(".json"), result)
    return path
