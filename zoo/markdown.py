"""Writing Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

MARKUP = re.compile(r"[\\`*\[\]<>|&#~!$]|\b_|_\b|:(?=//)|(?<=www)\.")
"""With what some renderers take for a formula, or turn into a link."""


def text(value: Any) -> str:
    return MARKUP.sub(lambda match: "\\" + match[0], " ".join(str(value).split()))


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits if abs(value) < 10 else 1}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [list(map(text, header)), ["---"] * len(header), *(list(map(text, row)) for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
