"""The stored models, with or without a server."""

from pannier.cli.client import Json
from pannier.cli.connection import server_if_running
from pannier.core.settings import Settings


def stored_models(timeout: float | None = None) -> list[Json]:
    """The entries of /api/tags. Reading the store here is far quicker than starting a server."""
    if client := server_if_running(timeout):
        return list(client.get("/api/tags")["models"])
    from pannier.service.describe import list_models
    from pannier.store.store import Store

    return list_models(Store(Settings.read().models))
