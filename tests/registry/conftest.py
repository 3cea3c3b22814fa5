import pytest

from pannier.registry import http, partial
from tests.store.shelf import Shelf
from tests.support.fake_hub import FakeHub
from tests.support.fake_registry import FakeRegistry, FakeStorage


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch, tmp_path):
    monkeypatch.setattr(http, "FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(partial, "SMALLEST_PART", 100_000)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("HF_TOKEN", "HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path / "models")


@pytest.fixture
def registry():
    with FakeRegistry() as server:
        yield server


@pytest.fixture
def storage():
    with FakeStorage() as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
