"""Taking a long stream a part at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

REQUESTS_AT_ONCE = 512


def chunks(items: Iterable[Any], size: int = REQUESTS_AT_ONCE) -> Iterator[list[Any]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
