"""A sweep's quality against its latency, as an SVG picture."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

WIDTH, HEIGHT, MARGIN, TICKS = 640, 400, 64, 4


def _axis(values: Sequence[float], start: float, stop: float) -> tuple[Callable[[float], float], list[float]]:
    room = 0.08 * (max(values) - min(values)) or 0.01
    low, high = min(values) - room, max(values) + room
    ticks = [low + (high - low) * tick / TICKS for tick in range(TICKS + 1)]
    return lambda value: start + (stop - start) * (value - low) / (high - low), ticks


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def plot(result: dict[str, Any]) -> str:
    points = [(row["latency_ms"] or 0.0, row["nll"], row["layers"]) for row in result["depths"]]
    x, across = _axis([latency for latency, _, _ in points], MARGIN, WIDTH - MARGIN / 2)
    y, upward = _axis([nll for _, nll, _ in points], HEIGHT - MARGIN, MARGIN)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"',
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(WIDTH / 2, 26, f"{result['base']}: {result['recommended']} layers are recommended"),
        _text(8, MARGIN - 14, "selection NLL (lower is better)", "start"),
        _text(WIDTH / 2, HEIGHT - 16, "milliseconds a request"),
        *(_text(x(tick), HEIGHT - MARGIN + 20, f"{tick:.1f}") for tick in across),
    ]
    for tick in upward:
        parts.append(f'<path d="M{MARGIN} {y(tick):.0f}H{WIDTH - MARGIN / 2}" stroke="#ddd"/>')
        parts.append(_text(MARGIN - 8, y(tick) + 4, f"{tick:.3f}", "end"))
    line = " ".join(f"{x(latency):.0f},{y(nll):.0f}" for latency, nll, _ in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="#36c"/>')
    for latency, nll, layers in points:
        colour = "#d60" if layers == result["recommended"] else "#36c"
        parts.append(f'<circle cx="{x(latency):.0f}" cy="{y(nll):.0f}" r="5" fill="{colour}"/>')
        parts.append(_text(x(latency) + 8, y(nll) - 8, str(layers), "start"))
    return "\n".join([*parts, "</svg>\n"])
