"""Commands that look at the registry and the plugins. None imports torch."""

from typing import Annotated, Any

import typer

from zoo.cli.common import AsJson, emit, print_table
from zoo.plugins.errors import unknown

app = typer.Typer()
plugin_app = typer.Typer(help="Work with plugins.", no_args_is_help=True)


@app.command("list")
def list_entries(
    kind: Annotated[
        str | None, typer.Argument(help="bases, vision, recipes, datasets, bakeoffs or candidates.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the registry."""
    from zoo.packages.urls import shown
    from zoo.registry import read_registry
    from zoo.registry.schema import ENTRY_TYPES

    if kind and kind not in ENTRY_TYPES:
        raise unknown("kind", kind, ENTRY_TYPES)

    def work() -> dict[str, Any]:
        registry, kinds = read_registry(), [kind] if kind else ENTRY_TYPES
        return {own: {name: entry.dump() for name, entry in getattr(registry, own).items()} for own in kinds}

    def show(listing: dict[str, Any]) -> None:
        for own, entries in listing.items():
            rows = [
                [name, entry.get("description") or shown(entry.get("source", ""))]
                for name, entry in entries.items()
            ]
            print_table([own, ""], rows or [["(none)", ""]])
            print()

    emit(work, as_json, show)


@app.command()
def show(name: str, as_json: AsJson = False) -> None:
    """Show a registry entry, and what follows from it."""
    import tomlkit

    from zoo.cli.describe import describe, without_none

    emit(lambda: describe(name), as_json, lambda entry: print(tomlkit.dumps(without_none(entry)), end=""))


@plugin_app.command("list")
def list_plugins(as_json: AsJson = False) -> None:
    """List the plugins, with the reason for any that cannot be loaded."""
    from zoo.plugins.manager import plugins

    def work() -> dict[str, Any]:
        return {
            name: {"origin": found.origin, "error": found.fault, "hooks": [] if found.fault else found.hooks}
            for name, found in plugins().items()
        }

    def show(listing: dict[str, Any]) -> None:
        rows = [
            [name, own["origin"], f"failed: {own['error']}" if own["error"] else ", ".join(own["hooks"])]
            for name, own in listing.items()
        ]
        print_table(["plugin", "from", "hooks"], rows)

    emit(work, as_json, show)
