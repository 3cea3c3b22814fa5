"""Exit codes, which docs/cli.md lists."""

from enum import IntEnum
from http import HTTPStatus

from pannier.core.errors import PannierError


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    DOES_NOT_FIT = 4
    NO_SERVER = 5
    # What a shell reports for a process ended by SIGPIPE.
    BROKEN_PIPE = 141


class NoServerError(PannierError):
    """Nothing answers at the address, or what answers is not Pannier."""


def exit_code(error: PannierError) -> ExitCode:
    if isinstance(error, NoServerError):
        return ExitCode.NO_SERVER
    if error.status == HTTPStatus.NOT_FOUND:
        return ExitCode.NOT_FOUND
    if error.status == HTTPStatus.INSUFFICIENT_STORAGE:
        return ExitCode.DOES_NOT_FIT
    return ExitCode.FAILED
