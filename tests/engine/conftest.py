import contextlib

import pytest

from tests.engine.rig import Rig
from tests.support.models import weights_path
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def model_path(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("tiny")

    def path(kind):
        if kind == "smol":
            return weights_path(store, "smol")
        file = folder / f"{kind}.gguf"
        return file if file.exists() else write_tiny_model(file, kind)

    return path


@pytest.fixture
def make_rig(model_path):
    with contextlib.ExitStack() as stack:
        yield lambda kind, **sizes: stack.enter_context(
            contextlib.closing(Rig(model_path(kind), **sizes))
        )
