"""Ollama's dialects, real vision and real reranking, through a running server."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageDraw

from pannier.core.sizes import MIB
from pannier.formats.dialects import text_view
from pannier.native import model as native_model
from tests.engine.rig import files_of
from tests.support.footprints import peak_of
from tests.support.models import create
from tests.support.reference import SHARED
from tests.support.server import pannier_server

FOLDER = SHARED / "dialects"
FAMILIES = ["gemma3", "mistral3", "llama4", "qwen3vl", "qwen3vlmoe", "qwen25vl", "gptoss"]
SMOLVLM = "hf.co/HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER = "hf.co/cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    with pannier_server(home / "store", home) as running:
        yield running


def pulled(server, name):
    response = server.post("/api/pull", model=name, stream=False)
    assert response.status_code == 200, response.text
    return name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dialect_gives_ollamas_tokens_fresh_cached_and_concurrently(server, family):
    recorded = json.loads((FOLDER / f"{family}.expected.json").read_text())
    create(server, family, FOLDER / f"{family}.gguf")

    def check(case):
        images = (
            [base64.b64encode((FOLDER / case["image"]).read_bytes()).decode()]
            if "image" in case
            else []
        )
        reply = server.generate(family, case["prompt"], **recorded["request"], images=images)
        assert (reply["response"], reply["prompt_eval_count"]) == (
            case["response"],
            case["prompt_eval_count"],
        )
        chosen = [step["logprob"] for step in reply["logprobs"]]
        expected = [step[0][1] for step in case["top_logprobs"]]
        assert chosen == pytest.approx(expected, abs=case["logprob_tolerance"])
        return reply["prompt_cached_count"]

    for case in recorded["cases"]:
        check(case)
        assert check(case) > 0 or case["prompt_eval_count"] < 32
    server.post("/api/generate", model=family, keep_alive=0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, recorded["cases"] * 2))
    assert not list((server.home / "cache").rglob("*-text.gguf"))
    server.post("/api/generate", model=family, keep_alive=0)


def test_without_custom_streams_a_dialect_loads_from_a_cached_rewrite(tmp_path, monkeypatch):
    monkeypatch.setenv("PANNIER_CACHE", str(tmp_path))
    monkeypatch.setattr(native_model, "streams_are_supported", lambda: False)
    model = native_model.Model(files_of(FOLDER / "gptoss.gguf"), native_model.Mode.READ)
    assert model.metadata("general.architecture") == "gpt-oss"
    model.close()
    with text_view(FOLDER / "gptoss.gguf") as view:
        assert [path.stat().st_size for path in tmp_path.rglob("*.gguf")] == [view.size]


def drawing(shape, colour, kind):
    image, file = Image.new("RGB", (400, 200), "white"), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((130, 30, 270, 170), fill=colour)
    image.save(file, kind)
    return base64.b64encode(file.getvalue()).decode()


def test_smolvlm_sees_and_its_projector_costs_nothing_until_then(server):
    def chat(messages, status=200):
        options = {"temperature": 0, "num_predict": 16}
        response = server.post(
            "/api/chat", model=SMOLVLM, messages=messages, options=options, stream=False
        )
        assert response.status_code == status, response.text
        return response.json()

    def row():
        return next(row for row in server.loaded() if row["name"].startswith(SMOLVLM))

    plan = server.post("/api/plan", model=pulled(server, SMOLVLM)).json()
    chat([{"role": "user", "content": "Hello"}])
    before = row()
    assert plan["projector"] > 150 * MIB
    assert before["size"] <= before["planned"] == plan["total"]

    red = drawing("ellipse", "red", "PNG")
    turns = [{"role": "user", "content": "What shape is this?", "images": [red]}]
    with peak_of(lambda: [before["pid"]]) as peak:
        first = chat(turns)
        turns += [first["message"], {"role": "user", "content": "What colour is the shape?"}]
        second = chat(turns)
    assert "circle" in first["message"]["content"].lower()
    assert "red" in second["message"]["content"].lower()
    assert second["prompt_cached_count"] >= first["prompt_eval_count"]
    assert (
        before["size"] + 100 * MIB
        < peak[0]
        <= row()["planned"]
        == plan["total"] + plan["projector"]
    )

    blue = drawing("rectangle", "blue", "WEBP")
    other = chat([{"role": "user", "content": "What colour is the shape?", "images": [blue]}])
    assert "blue" in other["message"]["content"].lower()
    assert "damaged" in chat([turns[0] | {"images": [red[:200]]}], status=400)["error"]
    assert row()["pid"] == before["pid"]


def test_the_reranker_gives_the_scores_on_its_model_card(server):
    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
    ]
    body = {"query": "How many people live in Berlin?", "documents": documents}
    results = server.post("/v1/rerank", model=pulled(server, RERANKER), **body).json()["results"]
    assert [result["index"] for result in results] == [1, 0]
    scores = [result["relevance_score"] for result in results]
    assert scores == pytest.approx([8.607138, -4.320078], abs=0.02)
