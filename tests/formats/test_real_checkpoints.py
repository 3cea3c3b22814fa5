"""Published checkpoints, judged by Hugging Face's tokenizers and by what the models say."""

import pytest
from tokenizers import Tokenizer

from pannier.formats.gguf import read_header
from tests.formats.corpus import CORPUS
from tests.formats.llama_runner import running
from tests.support.checkpoints import MINILM, SMOL, checkpoint
from tests.support.tiny_checkpoints import convert_folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return {
        repo: convert_folder(checkpoint(repo), tmp_path_factory.mktemp("converted"))
        for repo in (SMOL, MINILM)
    }


@pytest.mark.parametrize("repo", [SMOL, MINILM])
def test_token_ids_equal_those_of_hugging_face(converted, repo):
    reference = Tokenizer.from_file(str(checkpoint(repo) / "tokenizer.json")).compile()
    with running(converted[repo].model, vocab_only=True) as model:
        for text in [*CORPUS, "<|im_start|>user\nhi [SEP] there<|im_end|>\n"]:
            assert model.tokenize(text) == list(reference.encode(text, padding=None).ids), text


def test_smollm_keeps_its_template_and_answers(converted):
    header = read_header(converted[SMOL].model)
    assert "<|im_start|>assistant" in header.metadata["tokenizer.chat_template"]
    assert converted[SMOL].stop == ("<|im_end|>",)
    assert header.parameter_count == 134_515_008
    with running(converted[SMOL].model) as model:
        model.feed(model.tokenize("The capital of France is"))
        assert "Paris" in model.text([token for token, _ in model.greedy(2)])
