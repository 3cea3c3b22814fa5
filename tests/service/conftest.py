import pytest

from tests.support.models import create
from tests.support.reference import copy_store
from tests.support.server import pannier_server
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny_store(store, tmp_path_factory):
    """The real models, and `a`, `b`, `c` and `moe`: 13 layers, each with its own weights."""
    home = tmp_path_factory.mktemp("tiny-store")
    with pannier_server(copy_store(store, home / "store"), home) as server:
        for seed, name in enumerate("abc"):
            create(server, name, write_tiny_model(home / name, seed=seed, blocks=12, hidden=2048))
        create(server, "moe", write_tiny_model(home / "moe", "experts", blocks=12, hidden=512))
    return home / "store"
