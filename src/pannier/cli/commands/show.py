"""`pannier show`."""

import sys
from typing import Annotated

import typer

from pannier.cli.arguments import AsJson, Model
from pannier.cli.connection import any_server
from pannier.cli.describe import PARTS, describe
from pannier.cli.output import say, say_json, write


def show(
    context: typer.Context,
    model: Model,
    license: Annotated[bool, typer.Option("--license", help="Print its licence")] = False,
    modelfile: Annotated[bool, typer.Option("--modelfile", help="Print its Modelfile")] = False,
    parameters: Annotated[bool, typer.Option("--parameters", help="Print its options")] = False,
    system: Annotated[bool, typer.Option("--system", help="Print its system message")] = False,
    template: Annotated[bool, typer.Option("--template", help="Print its template")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Add its metadata and tensors")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a model."""
    parts = [part for part in PARTS if context.params[part]]
    if len(parts) + as_json > 1:
        context.fail(f"give only one of --{', --'.join(PARTS)} and --json")
    with any_server() as client:
        shown = client.post("/api/show", {"model": model, "verbose": verbose})
    if as_json:
        say_json(shown)
    elif parts:
        _print_part(parts[0], shown.get(parts[0], ""))
    else:
        say(*describe(shown, verbose=verbose))


def _print_part(part: str, text: str) -> None:
    # Saved to a file, these two are exact: a final newline would change the prompt.
    exact = part in ("system", "template") and not sys.stdout.isatty()
    write(text if exact or not text or text.endswith("\n") else text + "\n")
