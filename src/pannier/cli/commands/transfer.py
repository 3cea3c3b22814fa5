"""`pannier pull` and `pannier push`."""

from typing import Annotated

import typer

from pannier.cli.arguments import Insecure, Model
from pannier.cli.connection import any_server
from pannier.cli.progress import show_progress
from pannier.cli.pulling import pull_model


def pull(
    model: Model,
    insecure: Insecure = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask about a model too large to run here")
    ] = False,
) -> None:
    """Download a model from a registry or Hugging Face."""
    with any_server() as client:
        pull_model(client, model, insecure=insecure, ask=not yes)


def push(model: Model, insecure: Insecure = False) -> None:
    """Upload a model to a registry."""
    with any_server() as client:
        show_progress(client.stream("/api/push", {"model": model, "insecure": insecure}))
