"""The command that serves models over HTTP."""

import typer

app = typer.Typer()
