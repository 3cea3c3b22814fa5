"""Files that real Ollama converted, rewritten for llama.cpp and compared with Ollama's output."""

import json

import pytest
from PIL import Image

from pannier.formats.dialects import has_vision, image_style, projector_view, text_view
from pannier.formats.gguf import read_header
from tests.formats.llama_runner import MARKER, running
from tests.support.reference import REFERENCE, SHARED

FOLDER = SHARED / "dialects"
WITH_IMAGE_CASE = ["gemma3", "mistral3", "llama4", "qwen3vl", "qwen3vlmoe"]
FAMILIES = [*WITH_IMAGE_CASE, "qwen25vl", "gptoss"]


def written(view, destination):
    with view:
        view.write(destination)
    return destination


def cases(family, *, image):
    recorded = json.loads((FOLDER / f"{family}.expected.json").read_text())["cases"]
    return [case for case in recorded if ("image" in case) == image]


def assert_continues_as_ollama(model, case):
    steps = list(model.greedy(len(case["tokens"])))
    assert [token for token, _ in steps] == case["tokens"]
    for (_, logprobs), expected in zip(steps, case["top_logprobs"], strict=True):
        for token, logprob in expected:
            assert logprobs[token] == pytest.approx(logprob, abs=case["logprob_tolerance"])


@pytest.mark.parametrize("family", FAMILIES)
def test_text(family, tmp_path):
    with running(written(text_view(FOLDER / f"{family}.gguf"), tmp_path / "text")) as model:
        for case in cases(family, image=False):
            prompt = model.tokenize(case["prompt"])
            assert len(prompt) == case["prompt_eval_count"]
            model.reset()
            model.feed(prompt)
            assert_continues_as_ollama(model, case)


@pytest.mark.parametrize("family", WITH_IMAGE_CASE)
def test_image(family, tmp_path):
    blob = FOLDER / f"{family}.gguf"
    projector = written(projector_view(blob), tmp_path / "projector")
    (case,) = cases(family, image=True)
    image = Image.open(FOLDER / case["image"]).convert("RGB")
    with running(written(text_view(blob), tmp_path / "text")) as model:
        prompt = case["prompt"].replace("[img-0]", MARKER)
        used = model.feed_with_image(projector, prompt, image, image_style(read_header(blob)))
        assert used == case["prompt_eval_count"]
        assert_continues_as_ollama(model, case)


def test_qwen25vl_takes_an_image_though_there_is_no_reference_for_its_output(tmp_path):
    blob = FOLDER / "qwen25vl.gguf"
    projector = written(projector_view(blob), tmp_path / "projector")
    image = Image.open(FOLDER / "image.png").convert("RGB")
    with running(written(text_view(blob), tmp_path / "text")) as model:
        assert model.feed_with_image(projector, MARKER, image, image_style(read_header(blob))) > 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_header_alone_gives_the_same_views(family, tmp_path):
    blob = FOLDER / f"{family}.gguf"
    header = read_header(blob)
    sparse = tmp_path / "sparse"
    with sparse.open("wb") as file:
        file.write(blob.read_bytes()[: header.data_offset])
        file.truncate(header.size)
    assert has_vision(header) == (family != "gptoss")
    for view in (text_view, projector_view) if has_vision(header) else (text_view,):
        view(sparse).write(tmp_path / "dry", data=False)
        assert read_header(tmp_path / "dry") == view(blob).header


def test_ollamas_llama_and_bert_files_load_as_they_are():
    models = [blob for blob in (REFERENCE / "store/blobs").iterdir() if blob.stat().st_size > 1e7]
    assert models
    for blob in models:
        with blob.open("rb") as file:
            if file.read(4) == b"GGUF":
                assert (text_view(blob), projector_view(blob)) == (None, None)
