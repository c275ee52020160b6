"""Writes the three references from the code: `python docs/generate.py`."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_type_hints, is_typeddict

import typer

import zoo
from zoo.cli import app
from zoo.inference.decider import Decider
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
FUNCTIONS = {
    "bakeoff": "run_bakeoff",
    "train": "train",
    "rank": "rank",
    "sweep": "sweep",
    "calibrate": "calibrate",
    "soup": "soup",
    "teach": "teach",
    "decide": "load",
    "eval": "evaluate",
    "metrics": "metrics",
    "serve": "serve",
    "pack": "pack",
    "add": "add",
    "push": "push",
    "verify": "verify",
    "list": "list_entries list_runs",
    "history": "history",
    "show": "show",
    "data check": "check_data",
    "data show": "show_data",
    "data build": "build_data",
    "data decontaminate": "decontaminate",
    "data dedupe": "dedupe",
    "data vqa": "build_vqa",
    "data coco": "build_coco",
    "data compose": "compose_data",
    "plugin list": "list_plugins",
    "plugin new": "new_plugin",
    "plugin check": "check_plugin",
    "doctor": "doctor",
    "bench": "run_bench",
    "clean": "clean",
}
"""The functions of `zoo` behind each command, with spaces between."""
METHODS = {
    Decider: ["decide", "decide_many", "decide_table"],
    zoo.Classifier: ["fit", "predict", "predict_proba", "save"],
}
ALIASES = """\
`Data` is a dataset's name, a path, a pandas or polars DataFrame, an Arrow table, a `datasets.Dataset`, or a list
of dicts. `StrPath` is a text or a `Path`. `ColumnName` is a name or a number, and `ColumnNames` is one or several of
those. numpy's and pandas' values serve wherever a number or a list does. Bad input raises `zoo.InputError`, which is
a `ValueError`, and a failed check raises `zoo.CheckError`. Both are kinds of `zoo.ZooError`."""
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
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def cli_page() -> str:
    found = dict(commands(typer.main.get_command(app)))
    summaries = [
        (link(f"`{name}`"), command.help)
        for name, command in found.items()
        if not hasattr(command, "commands")
    ]
    parts = [
        "# Commands",
        f"{NOTICE} Exit code 2 is bad input, and 1 a failed check. Progress goes to standard error.",
        table(["Command", "Does"], summaries),
    ]
    for name, command in found.items():
        context = command.context_class(command, info_name=name)
        records = filter(None, (option.get_help_record(context) for option in command.params))
        if listed := table(["Takes", "Meaning"], ((f"`{a}`", " ".join(b.split())) for a, b in records)):
            parts += [f"## {name}", f"`{command.get_usage(context).removeprefix('Usage: ')}`", listed]
    return page(*parts)


def definition(thing: Any) -> Any:
    """The syntax tree of a class or a function."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def attribute_docstrings(kind: type) -> dict[str, str]:
    return {
        ast.unparse(key.target): ast.literal_eval(below.value)
        for key, below in pairwise(definition(kind).body)
        if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def meanings(model: type[Entry]) -> dict[str, str]:
    """The meaning of each key that a class adds. pydantic could read the docstrings too, but at every start."""
    docstrings = attribute_docstrings(model)
    added = {name: model.model_fields[name].description for name in inspect.get_annotations(model)}
    if missing := [name for name, text in added.items() if not text and name not in docstrings]:
        raise ValueError(f"{model.__name__}.{missing[0]} needs a docstring or a description")
    return {
        name: " ".join((text or docstrings[name]).split()).removesuffix(".") for name, text in added.items()
    }


def in_words(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return link({kind.__name__: title for kind, title in SECTIONS.items()}[schema["$ref"].split("/")[-1]])
    if "anyOf" in schema:
        return " or ".join(in_words(part) for part in schema["anyOf"] if part.get("type") != "null")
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
        parents = " and ".join(link(SECTIONS[base]) for base in model.__bases__ if base in SECTIONS)
        about = f"`[{title.lower()}.NAME]`." if is_kind else model.__doc__
        parts += [
            f"{'##' if is_kind else '###'} {title}",
            " ".join(filter(None, [about, parents and f"Also takes the keys of {parents}."])),
            table(["Key", "Type", "Default", "Meaning"], keys_of(model)),
        ]
    return page(*parts)


def code(text: str) -> str:
    """Code in a table's cell."""
    return "`" + text.replace("|", "\\|") + "`"


def entries(section: str) -> Iterator[tuple[list[str], str]]:
    """The names and the meaning of each entry of a docstring's `Args` or `Attributes`."""
    for names, meaning in re.findall(r"(?m)^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", section):
        yield names.split(", "), " ".join(meaning.split())


def callable_section(title: str, thing: Any, level: str) -> list[str]:
    """A function, method or class. One with a parameter that its docstring does not explain is refused."""
    about, *rest = re.split(r"(?m)^(Args|Attributes|Returns):\n", inspect.getdoc(thing) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    function = inspect.unwrap(thing.__init__ if inspect.isclass(thing) else thing)
    tree = definition(function)
    tree.args.args = [argument for argument in tree.args.args if argument.arg != "self"]
    declared = {argument.arg: argument for argument in (*tree.args.args, *tree.args.kwonlyargs)}
    parameters, rows = inspect.signature(function).parameters, []
    explained = {name for names, _ in entries(sections.get("Args", "")) for name in names}
    if tree.args.kwarg or explained != declared.keys():
        raise ValueError(
            f"{title} must name each argument, and explain it under `Args`: {explained ^ {*declared}}"
        )
    for names, meaning in entries(sections.get("Args", "")):
        types = dict.fromkeys(
            ast.unparse(declared[name].annotation).removesuffix(" | None") for name in names
        )
        defaults = dict.fromkeys(parameters[name].default for name in names)
        shown = ["required" if value is inspect.Parameter.empty else code(repr(value)) for value in defaults]
        rows.append([", ".join(map(code, names)), ", ".join(map(code, types)), ", ".join(shown), meaning])
    call = [argument.arg for argument in tree.args.args] + ["*, ..."] * bool(tree.args.kwonlyargs)
    returned = "" if inspect.isclass(thing) else f" -> {ast.unparse(tree.returns)}"
    results = (
        "" if inspect.isclass(thing) else " and ".join(link(kind.__name__) for kind in results_of(thing))
    )
    return [
        f"{level} {title}",
        f"`{title}({', '.join(call)}){returned}`",
        about.strip(),
        table(["Argument", "Type", "Default", "Meaning"], rows),
        table(
            ["Attribute", "Meaning"], ([code(a[0]), b] for a, b in entries(sections.get("Attributes", "")))
        ),
        " ".join(sections.get("Returns", "").split()),
        results and f"For the keys of the result, see {results}.",
    ]


def typed_dicts(hint: Any) -> list[type]:
    return [hint] if is_typeddict(hint) else [kind for part in get_args(hint) for kind in typed_dicts(part)]


def results_of(function: Any) -> list[type]:
    """The declared dictionaries that a function returns."""
    hint = function.__annotations__["return"]
    return typed_dicts(
        eval(hint, {**vars(inspect.getmodule(function)), "Decider": Decider})
        if isinstance(hint, str)
        else hint
    )


def result_sections(kinds: list[type]) -> Iterator[str]:
    """These dictionaries, and then those that they hold or extend."""
    for kind in (kinds := list(dict.fromkeys(kinds))):
        tree, hints, docstrings = definition(kind), get_type_hints(kind), attribute_docstrings(kind)
        names = (ast.unparse(base) for base in tree.bases)
        parents = [getattr(inspect.getmodule(kind), name) for name in names if name != "TypedDict"]
        rows = []
        for key in (key for key in tree.body if isinstance(key, ast.AnnAssign)):
            name, inner = key.target.id, typed_dicts(hints[key.target.id])
            see = [f"See {link(held.__name__)}." for held in inner]
            meaning = " ".join([*docstrings.get(name, "").split(), *see])
            rows.append([code(name), code(ast.unparse(key.annotation)), meaning])
            kinds += [held for held in inner if held not in kinds]
        kinds += [parent for parent in parents if parent not in kinds]
        yield f"### {kind.__name__}"
        yield " ".join(
            [kind.__doc__, *(f"It also has the keys of {link(parent.__name__)}." for parent in parents)]
        )
        yield table(["Key", "Type", "Meaning"], rows)


def api_page() -> str:
    commands_of = {name: command for command, names in FUNCTIONS.items() for name in names.split()}
    functions = {name: getattr(zoo, name) for name in (*commands_of, *zoo.__all__) if name.islower()}
    index = (
        [
            f"[`zoo.{name}`](#zoo{name})",
            f"`zoo {commands_of[name]}`" if name in commands_of else "",
            inspect.getdoc(function).splitlines()[0],
        ]
        for name, function in functions.items()
    )
    parts = [
        "# Python API",
        f"{NOTICE} [Working in Python](python.md) shows how the functions are used.",
        table(["Function", "Command", "Does"], index),
        ALIASES,
        "## Functions",
    ]
    for name, function in functions.items():
        parts += callable_section(f"zoo.{name}", function, "###")
    parts += ["## Decider", inspect.getdoc(Decider)]
    for kind, methods in METHODS.items():
        parts += callable_section("zoo.Classifier", kind, "##") if kind is zoo.Classifier else []
        for method in methods:
            parts += callable_section(f"{kind.__name__}.{method}", getattr(kind, method), "###")
    parts += [
        "## Results",
        "Each is a plain dictionary. A key whose type is `NotRequired` is there only if it applies.",
    ]
    return page(
        *parts, *result_sections([kind for function in functions.values() for kind in results_of(function)])
    )


PAGES = {"api.md": api_page, "cli.md": cli_page, "registry-keys.md": registry_page}

if __name__ == "__main__":
    for file_name, write in PAGES.items():
        (Path(__file__).parent / file_name).write_text(write(), encoding="utf-8")
