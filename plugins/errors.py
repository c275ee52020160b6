"""The errors that users see. The command line prints their message, without a traceback."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module, metadata
from typing import Any

from zoo.plugins.redaction import redacted_text

NO_ROOM = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "database or disk is full")
LONGEST_NAME = 200
FULL, LITE = "decider-zoo", "decider-zoo-lite"


class ZooError(Exception):
    """An error that users see. No URL in its message keeps its query or password."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted_text(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(ZooError, ValueError):
    """Something that the user gave cannot be used."""

    exit_code = 2


class WindowError(InputError):
    """A prompt does not fit the model's context window."""


class DamageError(InputError):
    """A package, or its base, is not what was stored."""


class ExportError(InputError):
    """A model cannot be written as an ONNX graph."""


class CheckError(ZooError):
    """A check failed, or a job could not finish."""


@contextmanager
def error_context(where: str) -> Iterator[None]:
    """Put a place in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from error.__cause__


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `known`, with the nearest ones."""
    name, names = redacted_text(name)[:LONGEST_NAME], sorted(known)
    by_case = {known_name.lower(): known_name for known_name in names}
    if near := get_close_matches(name.lower(), by_case, n=2):
        hint = "did you mean " + " or ".join(repr(by_case[match]) for match in near) + "?"
    elif names:
        hint = "known: " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    else:
        hint = "there are none"
    return InputError(f"unknown {what} {name!r}; {hint}")


def distribution() -> str:
    """Return the name of the installed distribution. Two hold these files, and the lite one has no torch."""
    return next((name for name in (FULL, LITE) if any(metadata.distributions(name=name))), FULL)


def _not_in_lite(purpose: str, module: str | None) -> InputError:
    return InputError(
        f"{purpose} needs `{str(module).partition('.')[0]}`, which {LITE} leaves out: it only runs the models "
        f"that `zoo pack --format onnx` exported. For anything else, install {FULL} in another environment"
    )


@contextmanager
def explaining_lite(purpose: str) -> Iterator[None]:
    """In the lite distribution, turn a missing library into an error that says where it is."""
    try:
        yield
    except ModuleNotFoundError as error:
        if distribution() != LITE:
            raise
        raise _not_in_lite(purpose, error.name) from None


def _lacks_extra(purpose: str, module: str, extra: str) -> InputError:
    name = distribution()
    if name == LITE and extra not in metadata.metadata(LITE).get_all("Provides-Extra", []):
        return _not_in_lite(purpose, module)
    return InputError(f"{purpose} needs `{module}`; install it with: pip install '{name}[{extra}]'")


def require_extra(name: str, purpose: str, extra: str) -> Any:
    """Import a module that one of the project's extras brings."""
    try:
        return import_module(name)
    except ImportError as error:
        raise _lacks_extra(purpose, error.name or name, extra) from None


def first_line(error: object) -> str:
    """Return the first line of a library's error, or the name of its class if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_room(error: BaseException | None) -> bool:
    """Return whether an error or its causes report a full disk. safetensors, SQLite, Arrow and Xet keep no errno."""
    while error is not None:
        if not isinstance(error, InputError) and any(words in str(error) for words in NO_ROOM):
            return True
        error = error.__context__
    return False
