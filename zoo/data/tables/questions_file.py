"""The questions file: each label column as a TOML table that its owner can edit and pass back."""

import tomllib
from pathlib import Path
from typing import Any

from zoo.data.tables.schema import Label
from zoo.files import atomic_write
from zoo.plugins.errors import InputError
from zoo.registry.fields import validated

GUIDE = """\
# One table for each label column. Edit it, and pass this file back with --questions.
#   type          "noul" (yes or no), "choice", "score" (ordered levels) or "tags" (several labels in a cell)
#   instructions  the question as the model reads it
#   values        as the table spells them: no then yes, or the lowest level first
#   descriptions  what a value means, such as { billing = "charges and refunds" }
#   same          other spellings, such as { biling = "billing" }
#   blank         what counts as no label, such as ["unsure"]
# Only for tags:
#   separator     what stands between them, such as ", "; "" if the cells are lists
#   none          the cells which say that no tag applies, such as ["none"], or [""] for an empty cell

"""


def read_questions(path: Path) -> dict[str, Label]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if not tables:
        raise InputError(f"{path} holds no questions")
    return {name: validated(Label, _completed(name, raw), f"{path}: {name}") for name, raw in tables.items()}


def default_instructions(column: str, kind: str) -> str:
    """The question that a column's name suggests, for a type of label."""
    words = "label" if column.isdigit() else " ".join(column.replace("_", " ").lower().split()).rstrip("?")
    if kind == "tags":
        return f"Does the {words} include {{tag}}?"
    if kind == "noul" or "?" in column:
        return f"{words.capitalize()}?"
    return f"Rate the {words}." if kind == "score" else f"What is the {words}?"


def _completed(name: str, raw: Any) -> Any:
    """A question that gives only its options' names, as `values` or as a bare list, is a choice among them."""
    raw = {"values": raw} if isinstance(raw, list) else raw
    if not isinstance(raw, dict):
        return raw
    separator = {"separator": ", "} if raw.get("type") == "tags" and "instructions" not in raw else {}
    return (
        separator | {"type": "choice", "instructions": default_instructions(name, str(raw.get("type")))} | raw
    )


def write_questions(path: Path, labels: dict[str, Label]) -> None:
    import tomlkit

    document = tomlkit.document()
    for name, label in labels.items():
        table = tomlkit.table()
        for key, value in label.model_dump(
            exclude=None if label.type == "tags" else {"separator", "none"}
        ).items():
            if isinstance(value, dict):
                table[key] = tomlkit.inline_table()
                table[key].update(value)
            else:
                table[key] = value
        table["values"].multiline(len(label.values) > 6)
        document[name] = table
    with atomic_write(path) as temporary:
        temporary.write_text(GUIDE + tomlkit.dumps(document), encoding="utf-8")
