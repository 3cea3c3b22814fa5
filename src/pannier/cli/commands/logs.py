"""`pannier logs`."""

from typing import Annotated

import typer

from pannier.cli.connection import configured_client
from pannier.cli.logfile import follow_log, last_lines
from pannier.cli.output import note, warn, write
from pannier.core.errors import NotFoundError
from pannier.core.settings import Settings


def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="Lines to begin with")] = 200,
) -> None:
    """Print the server's log."""
    path = Settings.read().log_file
    if not (client := configured_client()).is_local:
        warn(f"this is the log of this machine, not of {client.url}")
    if not path.exists():
        if not follow:
            raise NotFoundError(
                f"there is no log at {path}; set PANNIER_CACHE as the server has it set"
            )
        note(f"Waiting for {path}")
    for text in follow_log(path, lines) if follow else last_lines(path, lines):
        write(text)
