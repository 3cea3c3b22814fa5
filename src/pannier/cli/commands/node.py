"""`pannier node`."""

from typing import Annotated

import typer

from pannier.cli.output import warn
from pannier.core.address import Address


def node(
    host: Annotated[str, typer.Option(help="Address to listen on")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on")] = 50052,
    threads: Annotated[
        int | None, typer.Option(min=1, help="CPU threads; by default, one per usable core")
    ] = None,
) -> None:
    """Offer this machine's devices to a server.

    The server lists its nodes in PANNIER_RPC.
    """
    from pannier.service.node import run_node

    who = "any user of this machine" if Address(host).is_loopback else "anyone who can reach it"
    warn(
        f"the node's protocol is unauthenticated and unencrypted: {who} can read and write its "
        "memory. Between machines, use a private network or an SSH tunnel."
    )
    run_node(host, port, threads)
