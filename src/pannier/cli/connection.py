"""Finding the server that OLLAMA_HOST names, and making sure that it is Pannier."""

import contextlib
import os
from collections.abc import Iterator
from http import HTTPStatus

from pannier.cli.client import Client, NotListeningError
from pannier.cli.exits import NoServerError
from pannier.cli.output import note
from pannier.core.address import parse_address
from pannier.core.errors import BadRequestError, PannierError
from pannier.core.settings import read_variable

_PROBE_SECONDS = 15


def configured_client(timeout: float | None = None) -> Client:
    try:
        address = parse_address(read_variable("OLLAMA_HOST"))
    except ValueError as error:
        raise BadRequestError(f"OLLAMA_HOST: {error}") from None
    key = read_variable("PANNIER_API_KEY")
    if not (key.isascii() and key.isprintable()):
        raise BadRequestError("PANNIER_API_KEY may hold only printable ASCII characters")
    return Client(address, key, timeout)


def server_version(timeout: float | None = None) -> str:
    """Pannier's version at OLLAMA_HOST. Anything else that answers there is an error."""
    client = configured_client(timeout or _PROBE_SECONDS)
    try:
        reply = client.get("/api/version")
    except PannierError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        reply = {}
    if "pannier" in reply:
        return str(reply["pannier"])
    if "version" in reply:
        raise NoServerError(
            f"{client.url} is Ollama {reply['version']}, not Pannier; stop it (quit the app, or "
            "`sudo systemctl stop ollama`), or set OLLAMA_HOST to another port, such as "
            "127.0.0.1:11435"
        )
    raise NoServerError(f"what answers at {client.url} is not Pannier; check OLLAMA_HOST")


def running_server(timeout: float | None = None) -> Client:
    server_version(timeout)
    return configured_client(timeout)


def server_if_running(timeout: float | None = None) -> Client | None:
    """`None` when OLLAMA_HOST is this machine and nothing listens there."""
    try:
        return running_server(timeout)
    except NotListeningError:
        if configured_client().is_local:
            return None
        raise


@contextlib.contextmanager
def any_server() -> Iterator[Client]:
    """The running server, or else one that lasts as long as the block."""
    if client := server_if_running():
        yield client
        return
    note(f"No server is running at {configured_client().url}; starting a temporary one.")
    with temporary_server() as client:
        yield client


@contextlib.contextmanager
def temporary_server() -> Iterator[Client]:
    """A child that ends with this process, however that ends, and that only it has the key to."""
    from pannier.hosting import serve

    key = os.urandom(16).hex()
    with serve(env={"PANNIER_API_KEYS": key}) as url:
        yield Client(parse_address(url), key)
