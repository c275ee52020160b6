"""Small charts as SVG, for a file of their own or a place in a page. All text is escaped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
"""The first six stay apart under colour blindness."""
GREY, INK, GRID = "#8a919c", "#414854", "#e4e7ec"
LEFT, RIGHT, TOP, BOTTOM = 48, 16, 28, 42


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float = 0.0
    high: float = 1.0
    is_share: bool = False
    is_count: bool = False
    has_ticks: bool = True

    @classmethod
    def around(cls, title: str, values: Sequence[float], from_zero: bool = False) -> "Axis":
        low, high = 0 if from_zero else min(values), max(values)
        room = 0.08 * (high - low) or 0.05 * abs(high) or 1.0
        return cls(title, low if from_zero else low - room, high + room)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """At most six round values, each with its label."""
        if not self.has_ticks:
            return []
        least = max((self.high - self.low) / 5, 1 if self.is_count else 0)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        digits = max(0, -math.floor(math.log10(step) + 1e-9))
        form = f".{max(0, digits - 2)}%" if self.is_share else f",.{digits}f"
        return [(count * step, format(count * step, form)) for count in counts]

    def place(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


class Chart:
    """Marks are given in the axes' units, and later ones lie on top."""

    def __init__(self, x: Axis, y: Axis, width: int = 340, height: int = 250, heading: str = "") -> None:
        self.x, self.y, self.width, self.height = x, y, width, height
        self.top = TOP + (26 if heading else 0)
        self.parts = [_text(width / 2, 22, heading)] if heading else []
        for value, label in y.ticks:
            self.line([(x.low, value), (x.high, value)], GRID, 1)
            self.parts.append(_text(LEFT - 6, self._at((x.low, value))[1] + 4, label, "end"))
        self.parts += [_text(self._at((at, y.low))[0], height - BOTTOM + 16, label) for at, label in x.ticks]
        self.parts.append(_text(4, self.top - 14, y.title, "start"))
        self.parts.append(_text((LEFT + width - RIGHT) / 2, height - 7, x.title))

    def _at(self, point: Point) -> Point:
        across, upward = self.width - LEFT - RIGHT, self.height - self.top - BOTTOM
        return LEFT + across * self.x.place(point[0]), self.height - BOTTOM - upward * self.y.place(point[1])

    def line(self, points: Sequence[Point], paint: str, width: float = 2, dashed: bool = False) -> None:
        path = " ".join("{:.1f},{:.1f}".format(*self._at(point)) for point in points)
        style = f'stroke="{paint}" stroke-width="{width}"' + (' stroke-dasharray="4 4"' if dashed else "")
        self.parts.append(f'<polyline points="{path}" fill="none" stroke-linejoin="round" {style}/>')

    def dot(self, point: Point, paint: str, radius: float = 5, tip: str = "", label: str = "") -> None:
        x, y = self._at(point)
        shape = f'cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="{paint}" stroke="white"'
        self.parts.append(f"<circle {shape}><title>{escape(tip or label)}</title></circle>")
        if label:
            self.parts.append(_text(x + 7, y - 7, label, "start"))

    def box(self, bottom_left: Point, top_right: Point, paint: str, tip: str = "") -> None:
        (left, bottom), (right, top) = self._at(bottom_left), self._at(top_right)
        shape = f'x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{bottom - top:.1f}"'
        self.parts.append(f'<rect {shape} fill="{paint}"><title>{escape(tip)}</title></rect>')

    def svg(self, description: str) -> str:
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {self.width} {self.height}" role="img" '
            f'aria-label="{escape(description)}" font-family="sans-serif" font-size="12" fill="{INK}">'
        )
        return "\n".join(
            [opening, '<rect width="100%" height="100%" fill="white"/>', *self.parts, "</svg>\n"]
        )
