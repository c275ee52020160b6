"""The report's charts."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from zoo.bakeoff.report.blocks import Figure
from zoo.bakeoff.report.reading import Result, ranked
from zoo.bakeoff.report.tables import KIND_NAMES, interval
from zoo.chart import GREY, GRID, Axis, Chart, Point, colour
from zoo.scoring.metrics import BAND, BINS, HIGHER_IS_BETTER
from zoo.scoring.predictions import Prediction
from zoo.training.trust import outcomes

MAX_POINTS = 120
LEAST_COVERAGE = 0.1
"""Below this share of rows, a curve's swings are luck, and would set its scale."""
BARS = 20
BASELINE_GREYS = (GREY, "#2b3038", "#b9a88f")


def colours(result: Result) -> dict[str, str]:
    """An arm or a baseline has one colour throughout."""
    found = {name: colour(index) for index, (name, _) in enumerate(ranked(result))}
    for index, name in enumerate(result["baselines"]):
        found[f"baseline: {name}"] = BASELINE_GREYS[index % len(BASELINE_GREYS)]
    return found


def _metric_title(metric: str) -> str:
    return f"selection {metric} ({'higher' if metric in HIGHER_IS_BETTER else 'lower'} is better)"


def _trade_off(result: Result, title: str, unit: str, costs: Mapping[str, float | None]) -> list[Figure]:
    metric, paints = result["metric"], colours(result)
    arms = {
        name: (cost, arm["mean"]["selection"][metric], [run["selection"][metric] for run in arm["runs"]])
        for name, arm in ranked(result)
        if (cost := costs[name]) and arm["mean"]["selection"][metric] is not None
    }
    if not arms:
        return []
    floors = {
        f"baseline: {name}": value
        for name, own in result["baselines"].items()
        if (value := own["selection"].get(metric)) is not None
    }
    values = [*floors.values(), *(value for _, _, seeds in arms.values() for value in seeds)]
    across = Axis.around(unit, [cost for cost, _, _ in arms.values()], from_zero=True)
    chart = Chart(across, Axis.around(_metric_title(metric), values))
    for name, value in floors.items():
        chart.line([(across.low, value), (across.high, value)], paints[name], 1.5, dashed=True)
    for name, (cost, mean, seeds) in arms.items():
        chart.line([(cost, min(seeds)), (cost, max(seeds))], paints[name])
        chart.dot((cost, mean), paints[name], 6, f"{name}: {mean:.3f}, at {cost:,.1f} {unit}")
    return [Figure(title, chart, [(name, paints[name]) for name in (*arms, *floors)])]


def differences(result: Result) -> list[Figure]:
    incumbent, paints = result["rule"]["incumbent"], colours(result)
    found = {
        name: own
        for name, arm in ranked(result)
        if name != incumbent and (own := arm["vs_incumbent"]) and own["low"] is not None
    }
    if not found:
        return []
    ends = [0, *(own[end] for own in found.values() for end in ("low", "high"))]
    across = Axis("clear if it does not cross the dashed line", 0, len(found) + 1, has_ticks=False)
    chart = Chart(across, Axis.around(_metric_title(result["metric"]), ends))
    chart.line([(across.low, 0), (across.high, 0)], paints[incumbent], 1.5, dashed=True)
    for place, (name, own) in enumerate(found.items(), 1):
        chart.line([(place, own["low"]), (place, own["high"])], paints[name], 3)
        chart.dot((place, own["delta"]), paints[name], 6, f"{name}: {interval(own)}")
    return [
        Figure(f"Difference from {incumbent}", chart, [(name, paints[name]) for name in (*found, incumbent)])
    ]


def trade_offs(result: Result) -> list[Figure]:
    arms = result["arms"].items()
    latency = {name: arm["latency_ms"] for name, arm in arms}
    size = {name: (own := arm["runs"][0]["training"]) and own["parameters"] / 1e6 for name, arm in arms}
    return [
        *_trade_off(result, "Quality against latency", "milliseconds a request", latency),
        *_trade_off(result, "Quality against size", "million parameters", size),
    ]


def reliability_bins(predictions: Sequence[Prediction]) -> list[tuple[float, float, int]]:
    """The mean top probability, the accuracy and the count in each of ECE's bins that holds an answer."""
    top, right = outcomes([own for own in predictions if own.probs is not None])
    bins = np.minimum((top * BINS).astype(int), BINS - 1)
    members = (bins == index for index in np.unique(bins))
    return [(float(top[own].mean()), float(right[own].mean()), int(own.sum())) for own in members]


def reliability(title: str, predictions: Sequence[Prediction], paint: str) -> Figure:
    chart = Chart(Axis("probability of the answer given", is_share=True), Axis("right", is_share=True))
    chart.line([(0, 0), (1, 1)], GREY, 1, dashed=True)
    bins = reliability_bins(predictions)
    chart.line([(said, right) for said, right, _ in bins], paint, 1.5)
    for said, right, count in bins:
        radius = 2.5 + 8 * (count / len(predictions)) ** 0.5
        chart.dot((said, right), paint, radius, f"{count:,} rows: said {said:.0%}, right on {right:.0%}")
    return Figure(title, chart)


def reliability_by_kind(arm: str, predictions: Sequence[Prediction], paint: str) -> list[Figure]:
    kinds = {name: [own for own in predictions if own.kind == kind] for kind, name in KIND_NAMES.items()}
    found = [reliability(f"{arm}, {name} questions", own, paint) for name, own in kinds.items() if own]
    return found if len(found) > 1 else []


def yes_no(title: str, predictions: Sequence[Prediction]) -> Figure:
    """Takes answered yes/no rows."""
    counts, in_band = np.zeros((BARS, 2), int), 0
    for own in predictions:
        assert own.probs
        place = own.probs[1] * BARS  # a row on an edge goes to the outer bar, as the band leaves it out
        bar = math.ceil(place) - 1 if place < BARS / 2 else math.floor(place)
        counts[min(max(bar, 0), BARS - 1), own.gold] += 1
        in_band += BAND[0] < own.probs[1] < BAND[1]
    upward = Axis("rows", 0, 1.08 * counts.sum(axis=1).max(), is_count=True)
    chart = Chart(Axis("probability of yes", is_share=True), upward)
    chart.box((BAND[0], 0), (BAND[1], upward.high), GRID, "the band")
    legend = [("label: no", colour(4)), ("label: yes", colour(6))]
    for bar, (no, yes) in enumerate(counts.tolist()):
        for (name, paint), low, high in zip(legend, (0, no), (no, no + yes), strict=True):
            if high > low:
                left, right = (bar + 0.06) / BARS, (bar + 0.94) / BARS
                chart.box((left, low), (right, high), paint, f"{high - low:,} rows with {name}")
    return Figure(title, chart, [*legend, (f"band: {in_band:,} of {len(predictions):,} rows", GRID)])


def coverage_curve(predictions: Sequence[Prediction]) -> list[Point]:
    """The share of rows handled and their accuracy, as the threshold falls. It cannot part equal rows."""
    top, right = outcomes(predictions)
    order = np.argsort(-top)
    ends = np.flatnonzero(np.diff(top[order], append=-1))
    ends = ends[np.unique(np.linspace(0, len(ends) - 1, MAX_POINTS).round().astype(int))]
    hits = right[order].cumsum()
    return [((end + 1) / len(top), float(hits[end] / (end + 1))) for end in ends.tolist()]


def coverage(
    title: str,
    series: Mapping[str, Sequence[Prediction]],
    paints: Mapping[str, str],
    wanted: float | None,
    threshold: float | None = None,
) -> Figure:
    """The threshold is marked on the first series."""
    curves = {
        name: [point for point in coverage_curve(own) if point[0] >= LEAST_COVERAGE]
        for name, own in series.items()
    }
    lowest = min(wanted or 1, 0.95, *(accuracy for curve in curves.values() for _, accuracy in curve))
    upward = Axis("accuracy on those rows", max(0, lowest - 0.05), 1, is_share=True)
    chart = Chart(Axis("rows handled, the surest first", is_share=True), upward)
    legend = [(name, paints[name]) for name in curves]
    if wanted:
        chart.line([(0, wanted), (1, wanted)], GREY, 1, dashed=True)
    for name, curve in reversed(curves.items()):
        chart.line([(LEAST_COVERAGE, curve[0][1]), *curve], paints[name])
    first = next(iter(series))
    top, right = outcomes(series[first])
    if threshold is not None and (handled := top >= threshold).any():
        point = (float(handled.mean()), max(upward.low, float(right[handled].mean())))
        chart.dot(point, paints[first], 6, f"threshold {threshold:.3f}")
    return Figure(title, chart, legend)


def _smoothed(losses: Sequence[float]) -> list[Point]:
    """Means over runs of steps: one step's loss is mostly the luck of its rows."""
    pieces = np.array_split(np.arange(len(losses)), min(MAX_POINTS, max(len(losses) // 4, 10), len(losses)))
    values = np.asarray(losses)
    return [(float(piece.mean()) + 1, float(values[piece].mean())) for piece in pieces]


def training(losses: Mapping[str, Sequence[Sequence[float]]], paints: Mapping[str, str]) -> list[Figure]:
    """A chart for each arm, all on the same axes."""
    curves = {arm: [_smoothed(own) for own in losses.get(arm, ()) if own] for arm in paints}
    if not (points := [point for own in curves.values() for curve in own for point in curve]):
        return []
    across = Axis("step", 0, max(len(own) for runs in losses.values() for own in runs), is_count=True)
    upward, found = Axis.around("training loss", [loss for _, loss in points], from_zero=True), []
    for arm in filter(curves.get, curves):
        chart = Chart(across, upward)
        for curve in curves[arm]:
            chart.line(curve, paints[arm], 1.5)
            if len(curve) == 1:
                chart.dot(curve[0], paints[arm])
        found.append(Figure(arm, chart))
    return found
