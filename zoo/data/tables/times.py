"""A time column as numbers to sort by."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product

from zoo.data.tables.cells import number
from zoo.plugins.errors import InputError

CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
NAMED_MONTHS = ("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read(text: str, is_day_first: bool) -> float | None:
    with suppress(ValueError):
        return _seconds(datetime.fromisoformat(text))
    spaced, start = " ".join(re.split(r"[\s,./-]+", text)), "%d %m" if is_day_first else "%m %d"
    days = NAMED_MONTHS if re.search("[A-Za-z]{3}", text) else (f"{start} %Y", f"{start} %y", "%Y %m %d")
    for day, clock in product(days, CLOCKS):
        if (day + clock).count(" ") == spaced.count(" ") and clock.count(":") == spaced.count(":"):
            with suppress(ValueError):
                return _seconds(datetime.strptime(spaced, day + clock))
    return None


def read_times(places: Mapping[str, str]) -> dict[str, float]:
    """`places` gives where each distinct text first stands. One order of day and month must fit them all."""
    numbers = {text: float(amount) for text in places if (amount := number(text)) is not None}
    if len(numbers) == len(places):
        return numbers
    readings = [
        {text: value for text in places if (value := _read(text, is_day_first)) is not None}
        for is_day_first in (True, False)
    ]
    best, other = sorted(readings, key=len, reverse=True)
    advice = "write it as year-month-day, such as 2026-01-31"
    for text, where in places.items():
        if text not in best:
            raise InputError(f"{where}: the time {text!r} is not a date like the others; {advice}")
        if len(other) == len(places) and other[text] != best[text]:
            raise InputError(f"{where}: in {text!r}, either the day or the month could come first; {advice}")
    return best
