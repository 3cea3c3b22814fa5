"""The table of commands, and the one place where a failure becomes a line and an exit code."""

import importlib
import io
import sys
from collections.abc import Iterable

import typer

from pannier.cli.exits import ExitCode, exit_code
from pannier.cli.output import complain, say
from pannier.core.errors import PannierError

# Each command's module in `commands`, and its function there.
COMMANDS = {
    "serve": "serve.serve",
    "node": "node.node",
}
HIDDEN = {
    "start": "serve.serve",
}


def execute(arguments: list[str]) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        return _dispatch(arguments)
    except PannierError as error:
        complain(error)
        return exit_code(error)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else error)
    except typer.TyperException as error:
        topic = f" {arguments[0]}" if arguments and arguments[0] in COMMANDS else ""
        complain(f"{error.format_message()} (see `pannier help{topic}`)")
        return ExitCode.USAGE
    except typer.Abort:
        complain("cancelled")
    return ExitCode.FAILED


def _dispatch(arguments: list[str]) -> int:
    every = COMMANDS | HIDDEN
    # Importing only the command that runs is what keeps `pannier list` quick.
    names = arguments[:1] if arguments and arguments[0] in every else every
    command = typer.main.get_command(_application(names))
    return command.main(arguments, "pannier", standalone_mode=False) or ExitCode.OK


def _application(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_root)
    for name in names:
        module, function = (COMMANDS | HIDDEN)[name].split(".")
        command = getattr(importlib.import_module(f"pannier.cli.commands.{module}"), function)
        app.command(name, hidden=name in HIDDEN)(command)
    return app


def _root(context: typer.Context) -> None:
    """Run language models on your own machine, in place of Ollama."""
    if context.invoked_subcommand is None:
        say(context.get_help())
