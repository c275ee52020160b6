"""Writes the two references from the code: `python docs/generate.py`."""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

from zoo.cli import app
from zoo.registry.datasets import Building, Columns, DatasetEntry, Mapping, Parts, Teacher
from zoo.registry.fields import Entry
from zoo.registry.recipes import RecipeEntry, Settings, Stage
from zoo.registry.schema import Arm, BakeoffEntry, BaseEntry, CandidateEntry, Rule, Shape, VisionEntry

NOTICE = "`python docs/generate.py` writes this page from the code."
SECTIONS: dict[type[Entry], str] = {
    BaseEntry: "Bases",
    Shape: "Shape",
    VisionEntry: "Vision",
    RecipeEntry: "Recipes",
    Stage: "Stage",
    Settings: "Settings",
    DatasetEntry: "Datasets",
    Parts: "Splits",
    Columns: "Columns",
    Building: "Source",
    Mapping: "Mapping",
    Teacher: "Teacher",
    BakeoffEntry: "Bakeoffs",
    Arm: "Arm",
    Rule: "Rule",
    CandidateEntry: "Candidates",
}
TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "true or false"}
BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def link(title: str) -> str:
    return f"[{title}](#{title.lower().replace('`', '').replace(' ', '-')})"


def page(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def commands(command: Any, name: str = "zoo") -> Iterator[tuple[str, Any]]:
    yield name, command
    for word, own in getattr(command, "commands", {}).items():
        yield from commands(own, f"{name} {word}")


def cli_page() -> str:
    found = dict(commands(typer.main.get_command(app)))
    summaries = [(link(f"`{name}`"), own.help) for name, own in found.items() if not hasattr(own, "commands")]
    parts = [
        "# Commands",
        f"{NOTICE} Exit code 2 is bad input, and 1 a failed check. Progress goes to standard error.",
        table(["Command", "Does"], summaries),
    ]
    for name, command in found.items():
        context = command.context_class(command, info_name=name)
        records = filter(None, (own.get_help_record(context) for own in command.params))
        if listed := table(["Takes", "Meaning"], ((f"`{a}`", " ".join(b.split())) for a, b in records)):
            parts += [f"## {name}", f"`{command.get_usage(context).removeprefix('Usage: ')}`", listed]
    return page(*parts)


def meanings(model: type[Entry]) -> dict[str, str]:
    """Of the keys that this class adds. pydantic could read the docstrings too, but would do so at every start."""
    body = ast.parse(inspect.getsource(model)).body[0].body
    docstrings = {
        ast.unparse(key.target): ast.literal_eval(below.value)
        for key, below in pairwise(body)
        if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    own = {name: model.model_fields[name].description for name in inspect.get_annotations(model)}
    if missing := [name for name, text in own.items() if not text and name not in docstrings]:
        raise ValueError(f"{model.__name__}.{missing[0]} needs a docstring or a description")
    return {name: (text or docstrings[name]).removesuffix(".") for name, text in own.items()}


def in_words(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return link({own.__name__: title for own, title in SECTIONS.items()}[schema["$ref"].split("/")[-1]])
    if "anyOf" in schema:
        return " or ".join(in_words(own) for own in schema["anyOf"] if own.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"[{', '.join(map(in_words, schema['prefixItems']))}]"
    if schema["type"] == "array":
        return f"list of {grouped(schema['items'])}"
    if schema["type"] == "object":
        values = schema.get("additionalProperties")
        return f"table of {grouped(values)}" if isinstance(values, dict) else "table"
    bounds = ", ".join(f"{sign} {schema[key]}" for key, sign in BOUNDS.items() if key in schema)
    return f"{TYPES[schema['type']]} {bounds}".strip()


def grouped(schema: dict[str, Any]) -> str:
    return f"({in_words(schema)})" if "anyOf" in schema else in_words(schema)


def keys_of(model: type[Entry]) -> Iterator[list[str]]:
    schemas = model.model_json_schema()["properties"]
    for name, meaning in meanings(model).items():
        field = model.model_fields[name]
        schema = schemas[key := field.alias or name]
        default = "" if (value := schema.get("default")) in (None, "", [], {}) else f"`{json.dumps(value)}`"
        yield [f"`{key}`", in_words(schema), "required" if field.is_required() else default, meaning]


def registry_page() -> str:
    parts = ["# Registry keys", f"{NOTICE} [The registry](registry.md) says where entries go."]
    parts.append("Wherever a list of files, datasets or columns is due, one text will do.")
    for model, title in SECTIONS.items():
        is_kind = model.__name__.endswith("Entry")
        parents = " and ".join(link(SECTIONS[own]) for own in model.__bases__ if own in SECTIONS)
        about = f"`[{title.lower()}.NAME]`." if is_kind else model.__doc__
        parts += [
            f"{'##' if is_kind else '###'} {title}",
            " ".join(filter(None, [about, parents and f"Also takes the keys of {parents}."])),
            table(["Key", "Type", "Default", "Meaning"], keys_of(model)),
        ]
    return page(*parts)


PAGES = {"cli.md": cli_page, "registry-keys.md": registry_page}

if __name__ == "__main__":
    for file_name, write in PAGES.items():
        (Path(__file__).parent / file_name).write_text(write(), encoding="utf-8")
