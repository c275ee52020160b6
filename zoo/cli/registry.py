"""Commands that look at the registry. None imports torch."""

from typing import Annotated, Any

import typer

from zoo.cli.common import AsJson, emit, print_table
from zoo.plugins.errors import unknown

app = typer.Typer()


@app.command("list")
def list_entries(
    kind: Annotated[
        str | None, typer.Argument(help="bases, vision, recipes, datasets, bakeoffs or candidates.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the registry."""
    from zoo.registry import read_registry
    from zoo.registry.schema import ENTRY_TYPES
    from zoo.urls import is_url, shown

    if kind and kind not in ENTRY_TYPES:
        raise unknown("kind", kind, ENTRY_TYPES)

    def dumped(entry: Any) -> dict[str, Any]:
        keys = entry.dump()
        return keys | {"source": shown(keys["source"])} if is_url(keys.get("source") or "") else keys

    def work() -> dict[str, Any]:
        registry, kinds = read_registry(), [kind] if kind else ENTRY_TYPES
        return {own: {name: dumped(entry) for name, entry in getattr(registry, own).items()} for own in kinds}

    def show(listing: dict[str, Any]) -> None:
        for own, entries in listing.items():
            rows = [
                [name, entry.get("description") or entry.get("source", "")] for name, entry in entries.items()
            ]
            print_table([own, ""], rows or [["(none)", ""]])
            print()

    emit(work, as_json, show)


@app.command()
def show(
    entry: Annotated[
        str, typer.Argument(metavar="NAME", help="A name, KIND/NAME, or a model's NAME@DIGEST.")
    ],
    as_json: AsJson = False,
) -> None:
    """Show a registry entry, and what follows from it."""
    import tomlkit

    from zoo.cli.describe import describe, without_none

    emit(lambda: describe(entry), as_json, lambda shown: print(tomlkit.dumps(without_none(shown)), end=""))
