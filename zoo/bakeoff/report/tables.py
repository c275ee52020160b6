"""The tables that the result alone gives."""

from typing import Any

from zoo.bakeoff.report.blocks import Table
from zoo.bakeoff.report.reading import (
    Result,
    featured,
    percent,
    ranked,
    shown_split,
    split_name,
    typical_scores,
)
from zoo.bakeoff.report.verdict import unlearned
from zoo.kinds import KINDS
from zoo.markdown import number
from zoo.progress import duration

KIND_NAMES = {"noul": "yes/no", "choice": "choice", "score": "ordered"}


def interval(own: dict[str, Any] | None) -> str:
    if not own or own["delta"] is None or own["low"] == own["high"] == 0:
        return "-"
    ends = "" if own["low"] is None else f" ({own['low']:+.3f}, {own['high']:+.3f})"
    return f"{own['delta']:+.3f}{ends}"


def leaderboard(result: Result, with_seeds: bool = False) -> Table:
    metric, split, rows = result["metric"], shown_split(result), []
    prefix, seeds = "test " if split == "test" else "", ["each seed"] if with_seeds else []
    header = ["arm", f"selection {metric}", f"vs {result['rule']['incumbent']}", *seeds]

    def line(name: str, scores: Result, arm: Result) -> list[Any]:
        each = ", ".join(number(run["selection"][metric]) for run in arm.get("runs", ())) or "-"
        return [
            *(name, number(scores["selection"].get(metric)), interval(arm.get("vs_incumbent"))),
            *([each] if with_seeds else []),
            *(number((scores.get(split) or {}).get(key)) for key in ("accuracy", "ece")),
            number(arm.get("latency_ms"), 1),
        ]

    mark = " (winner)" if result["verdict"] == "better" else " (chosen)"
    rows = [line(name + mark * (name == result["winner"]), arm["mean"], arm) for name, arm in ranked(result)]
    rows += [line(f"baseline: {name}", scores, {}) for name, scores in result["baselines"].items()]
    return Table([*header, f"{prefix}acc", f"{prefix}ECE", "ms"], rows)


def thresholds(trust: Result) -> Table:
    fits = list(trust["questions"].items())
    rows = [
        [
            *(name, number(fit["threshold"]), percent(fit["share"])),
            *(percent(fit["observed"]), percent(fit["bound"]), number(fit["rows"]), number(fit["clusters"])),
        ]
        for name, fit in fits + [("all together", trust["overall"])] * (len(fits) > 1)
    ]
    return Table(["question", "threshold", "handled", "right", "at least", "rows", "clusters"], rows)


def family_scores(result: Result) -> Table:
    flagged, keys = unlearned(result), ("nll", "brier", "ece")
    rows = [
        [
            family + " (learned nothing)" * (family in flagged),
            *(number(own["n"]), percent(own["accuracy"]), *(number(own[key]) for key in keys)),
            number(own["intelligence"], 1),
        ]
        for family, own in typical_scores(result, featured(result))["by_family"].items()
    ]
    return Table(["question or family", "rows", "accuracy", "NLL", "Brier", "ECE", "Intelligence"], rows)


def family_accuracy(result: Result) -> Table:
    split = shown_split(result)
    columns = {name: [run[split] for run in arm["runs"]] for name, arm in ranked(result)}
    columns |= {
        f"baseline: {name}": [own[split]] for name, own in result["baselines"].items() if own.get(split)
    }

    def mean(runs: list[Result], family: str) -> str:
        values = [run["by_family"][family]["accuracy"] for run in runs if family in run["by_family"]]
        return percent(sum(values) / len(values) if values else None)

    families = typical_scores(result, featured(result))["by_family"]
    rows = [[family, *(mean(runs, family) for runs in columns.values())] for family in families]
    return Table(["question or family", *columns], rows)


def runs(result: Result) -> Table:
    keys, metric, split = ("accuracy", "nll", "brier", "ece"), result["metric"], shown_split(result)
    kinds = [kind for kind in KINDS if kind in typical_scores(result, featured(result))["competence"]]
    rows = [
        [
            *(run.get("candidate") or f"{name}, seed {run['seed']}", number(run["selection"][metric])),
            *(number(run[split][key]) for key in keys),
            *(number(run[split][key], 1) for key in ("intelligence", "band")),
            *(number(run[split]["competence"].get(kind), 1) for kind in kinds),
        ]
        for name, arm in ranked(result)
        for run in arm["runs"]
    ]
    header = ["run", f"selection {metric}", f"{split_name(result)} accuracy", "NLL", "Brier", "ECE"]
    return Table([*header, "Intelligence", "in band", *(KIND_NAMES[kind] for kind in kinds)], rows)


def effort(result: Result) -> Table:
    trained = [(name, arm, own) for name, arm in ranked(result) if (own := arm["runs"][0]["training"])]
    rare = [
        key for key in ("teacher_rows", "anchor_rows", "too_long") if any(own[key] for *_, own in trained)
    ]
    keys, rows = ("parameters", "rows", "steps", "tokens", *rare), []
    for name, arm, own in trained:
        overrides = ", ".join(f"{key}={value}" for key, value in arm["overrides"].items()) or "-"
        figures = [*(number(own[key]) for key in keys), duration(own["seconds"])]
        rows.append([name, arm["base"], arm["layers"], arm["recipe"], overrides, *figures])
    counts = (key.replace("_", " ") for key in keys)
    return Table(["arm", "base", "layers", "recipe", "overrides", *counts, "time"], rows)


def held_out(result: Result) -> Table:
    rows = [
        [name, interval(arm.get("test_vs_incumbent"))]
        + [number(arm.get("unseen_drop", {}).get(key)) for key in ("accuracy", "intelligence")]
        + [" to ".join(number(end, 1) for end in arm.get("capability_range", ())) or "-"]
        for name, arm in ranked(result)
    ]
    drops = ["accuracy drop on unseen", "Intelligence drop on unseen", "Capability (an estimate)"]
    header = ["arm", f"test {result['metric']} vs {result['rule']['incumbent']}", *drops]
    width = len(header) if "unseen" in result["rows"] else 2
    return Table(header[:width], [row[:width] for row in rows])
