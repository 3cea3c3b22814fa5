"""Real Ollama and the store it wrote, for the checks and benchmarks."""

import contextlib
import os
import shutil
from pathlib import Path

from tests.support.checkpoints import CACHE
from tests.support.processes import free_port, listening

SHARED = Path(__file__).resolve().parents[3] / "shared"
REFERENCE = Path(os.environ.get("PANNIER_REFERENCE") or CACHE / "reference")
OLLAMA = REFERENCE / "ollama" / "bin" / "ollama"


def copy_store(source, destination):
    """A private store. Blobs never change, so they are hard links where possible."""

    def link_or_copy(file, target):
        if Path(file).parent.name == "blobs":
            with contextlib.suppress(OSError):
                return os.link(file, target)
        return shutil.copy2(file, target)

    return Path(shutil.copytree(source, destination, copy_function=link_or_copy))


@contextlib.contextmanager
def ollama_server(store, home, **variables):
    port = free_port()
    home.mkdir(parents=True, exist_ok=True)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_MODELS": str(store),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        **variables,
    }
    with listening([OLLAMA, "serve"], port, home / "ollama.log", env):
        yield f"http://127.0.0.1:{port}"
