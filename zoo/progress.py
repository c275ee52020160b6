"""Messages and progress, always on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

LOG_EVERY_SECONDS = 20
_may_draw = True


def use_plain_lines() -> None:
    """For a process that shares its terminal with others, whose bars would overwrite each other."""
    global _may_draw
    _may_draw = False


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@cache
def say_once(message: str | None) -> None:
    if message:
        say(message)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, note="")`. A terminal gets a bar; a log gets a line now and then."""
    if _may_draw and sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress, TextColumn

        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}"))
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(title), total=total, completed=done, note="")
            yield lambda count=1, note="": bar.update(task, advance=count, note=note)
        return

    started = time.monotonic()
    first, due = done, started + LOG_EVERY_SECONDS / 4

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, due
        done, now = done + count, time.monotonic()
        if now >= due and done > first:
            left = (now - started) / (done - first) * (total - done)
            say(f"{title}: {done:,}/{total:,}, {duration(left)} left" + (f", {note}" if note else ""))
            due = now + LOG_EVERY_SECONDS

    yield advance
