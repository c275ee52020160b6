"""The libraries of the `data` and `tables` extras, imported when they are needed."""

from importlib import import_module
from typing import Any

from zoo.plugins.errors import InputError


def library(name: str, purpose: str, extra: str = "data") -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs `{error.name or name}`; install it with: pip install 'decider-zoo[{extra}]'"
        ) from None
