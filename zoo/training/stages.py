"""From a recipe and overrides to the settings of each stage."""

from dataclasses import dataclass
from typing import Any

from zoo.plugins.errors import InputError, unknown
from zoo.registry import Registry
from zoo.registry.recipes import Settings

FROM_BASE = "base"
REPLACES = {"epochs": "max_steps", "rows_per_step": "tokens_per_step"}
"""Setting the first key clears the second, which would otherwise win over it."""


@dataclass(frozen=True)
class Stage:
    name: str
    settings: Settings
    start: str | None
    """`FROM_BASE`, a model, or None for the stage before."""
    kept: frozenset[str] = frozenset()
    """The keys that the user set. The run's own data replaces `data` and `replay` unless they are among them."""


def _over(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    cleared = {REPLACES[key] for key in upper if key in REPLACES}
    return {**{key: value for key, value in lower.items() if key not in cleared}, **upper}


def _apply(stages: list[dict[str, Any]], keys: dict[str, Any]) -> list[dict[str, Any]]:
    """A start belongs to the first stage; all other keys go to every stage."""
    later = {key: value for key, value in keys.items() if key != "from"}
    return [_over(stage, later if index else keys) for index, stage in enumerate(stages)]


def _expand(name: str, registry: Registry, inside: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    if name in inside:
        raise InputError(f"recipe {name!r} includes itself")
    shared = registry.get("recipes", name).dump()
    shared.pop("description", None)
    start, listed = shared.pop("from", None), shared.pop("stages", None) or [{}]
    stages = []
    for own in listed:
        if included := own.pop("recipe", None):
            stages += _apply(_expand(included, registry, (*inside, name)), _over(shared, own))
        else:
            stages.append({"name": name, **_over(shared, own)})
    return _apply(stages, {"from": start} if start else {})


def resolve_recipe(name: str, registry: Registry, overrides: dict[str, Any]) -> list[Stage]:
    by_stage = {key: value for key, value in overrides.items() if isinstance(value, dict)}
    tables = _apply(_expand(name, registry), {k: v for k, v in overrides.items() if k not in by_stage})
    names = [table.pop("name") for table in tables]
    for stage_name in by_stage.keys() - set(names):
        raise unknown(f"stage of recipe {name!r}:", stage_name, set(names))
    stages: list[Stage] = []
    for stage_name, table in zip(names, tables, strict=True):
        own = by_stage.get(stage_name, {})
        table = _over(table, own)
        start = table.pop("from", None) or (None if stages else FROM_BASE)
        if start:  # nothing before this stage could reach the result
            stages = []
        stages.append(
            Stage(stage_name, Settings(**table), start, frozenset({*own, *overrides.keys() - {"data"}}))
        )
    return stages
