"""The arguments of the public functions: their types, and numpy's and pandas' values as Python's own."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

from zoo.data.content import plain_data
from zoo.data.datasets import columns_given
from zoo.plugins.errors import InputError, explaining_lite, unknown
from zoo.registry.datasets import Columns

StrPath: TypeAlias = str | Path
ColumnName: TypeAlias = str | int
ColumnNames: TypeAlias = ColumnName | Collection[ColumnName]
"""One column of a table or several: a list, or one text with commas between the names."""

DATA_PARAMETERS = frozenset({"data", "target", "test", "table"})
"""These may hold a whole table, which `as_source` reads."""
MAPPING_PARAMETERS = frozenset({"set", "rule"})
REFERENCE_PARAMETERS = frozenset({"base", "model", "models", "teacher"})

P = ParamSpec("P")
R = TypeVar("R")


class ArgumentError(InputError, TypeError):
    """A function was given a keyword that it does not take."""


def plain_argument(value: Any, name: str = "") -> Any:
    """An argument with its arrays, Series and ranges as lists, and its scalars as Python's own."""
    if isinstance(value, Mapping) or (name in MAPPING_PARAMETERS and hasattr(value, "items")):
        return {
            plain_data(key): os.fspath(item) if isinstance(item, os.PathLike) else plain_argument(item, key)
            for key, item in value.items()
        }
    if isinstance(value, str | bytes):
        return plain_data(value)
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    if (
        isinstance(value, Iterable)
        and getattr(value, "shape", None) != ()
        and not isinstance(value, set | frozenset)
    ):
        return [*map(plain_argument, value)]
    return float("nan") if isinstance(value, float) and value != value else plain_data(value)


def _check_kinds(arguments: Mapping[str, Any]) -> None:
    """Refuse the objects that are easily given in place of their names: a loaded model, a table or a column."""
    for name in REFERENCE_PARAMETERS & arguments.keys():
        for value in given if isinstance(given := arguments[name], list | tuple) else [given]:
            if hasattr(value, "columns") or not isinstance(value, Iterable | os.PathLike | None):
                raise InputError(f"`{name}` takes a name or a path; got a {type(value).__name__}")
    tables = (arguments[name] for name in DATA_PARAMETERS & arguments.keys())
    columns = [column for table in tables for column in getattr(table, "columns", ())]
    for name in Columns.model_fields.keys() & arguments.keys():
        if type(value := arguments[name]).__name__ == "Series" and value.name in columns:
            raise InputError(
                f"`{name}` takes a column's name, and not the column; write {name}={value.name!r}"
            )


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function take numpy's and pandas' values, and name the keyword that a misspelt one may stand for."""
    names = list(inspect.signature(function).parameters)

    def plain(name: str, value: Any) -> Any:
        return value if name in DATA_PARAMETERS else plain_argument(value, name)

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> R:
        for name in keywords:
            if name not in names:
                raise ArgumentError(f"{function.__name__}: {unknown('argument', name, names)}")
        _check_kinds(dict(zip(names, args, strict=False)) | keywords)
        given = [*map(plain, names, args), *args[len(names) :]]
        with explaining_lite(f"zoo.{function.__name__}"):
            return function(*given, **{name: plain(name, value) for name, value in keywords.items()})

    return call


def column_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that say how to read a table, among a function's `locals()`."""
    return {key: arguments[key] for key in Columns.model_fields}


def columns_among(arguments: Mapping[str, Any]) -> Columns | None:
    """The columns that a function's arguments name, given its `locals()`."""
    return columns_given(**column_keys(arguments))


def listed(paths: StrPath | Sequence[StrPath] | None) -> list[str]:
    """One name or path, several or none, as a list of texts."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]
