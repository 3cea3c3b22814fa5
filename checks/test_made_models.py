"""Models that a real server quantizes or imports, against what it promised of them."""

import base64

import pytest

from tests.support.models import create
from tests.support.reference import SHARED
from tests.support.server import pannier_server

FOLDER = SHARED / "dialects"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("made")
    with pannier_server(home / "store", home) as running:
        yield running


@pytest.mark.parametrize("family", ["gemma3", "qwen3vl"])
def test_a_quantized_dialect_still_takes_images(server, family):
    original = create(server, f"{family}:f16", FOLDER / f"{family}.gguf")
    body = {"model": family, "from": original, "quantize": "q8_0", "stream": False}
    [warning] = server.post("/api/create", **body).json()["warnings"]
    assert "Ollama may not run" in warning["message"]
    shown = server.post("/api/show", model=family).json()
    assert shown["details"]["quantization_level"] == "Q8_0"
    image = base64.b64encode((FOLDER / "image.png").read_bytes()).decode()
    plain, seeing = (
        server.generate(family, "hi", {"num_predict": 1}, images=images) for images in ([], [image])
    )
    assert seeing["prompt_eval_count"] > plain["prompt_eval_count"]


def test_a_checkpoint_is_planned_before_its_download_as_after_it(server):
    name = "hf.co/sentence-transformers/all-MiniLM-L6-v2"
    before = server.post("/api/plan", model=name, remote=True).json()
    server.post("/api/pull", model=name, stream=False).raise_for_status()
    assert before["total"] == server.post("/api/plan", model=name).json()["total"]
