from tests.conftest import own_store, server, store

__all__ = ["own_store", "server", "store"]
