"""Arguments that several commands share."""

from typing import Annotated

import typer

from pannier.cli.stored import stored_models
from pannier.core.errors import PannierError

_COMPLETION_SECONDS = 1


def stored_names() -> list[str]:
    """For the Tab key, which must neither wait nor complain."""
    try:
        return [model["name"] for model in stored_models(_COMPLETION_SECONDS)]
    except PannierError:
        return []


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's name", autocompletion=stored_names)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Reach the registry by plain HTTP")]
