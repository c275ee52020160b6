"""A time column as numbers to sort by."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from zoo.plugins.errors import InputError
from zoo.tables.cells import number

LOCAL_DATE = re.compile(r"(\d{1,4})[./-](\d{1,2})[./-](\d{1,4}),?\s*(.*)")
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read(text: str, is_day_first: bool) -> float | None:
    with suppress(ValueError):
        return _seconds(datetime.fromisoformat(text))
    if not (parts := LOCAL_DATE.fullmatch(text)):
        return None
    year = "%Y" if len(parts[3]) > 2 else "%y"
    day = "%Y %m %d" if len(parts[1]) == 4 else f"%d %m {year}" if is_day_first else f"%m %d {year}"
    for clock in CLOCKS:
        with suppress(ValueError):
            return _seconds(datetime.strptime(" ".join(parts.groups()).strip(), day + clock))
    return None


def read_times(places: Mapping[str, str]) -> dict[str, float]:
    """`places` gives where each distinct text first stands. One order of day and month must fit them all."""
    numbers = {text: float(value) for text in places if (value := number(text)) is not None}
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
