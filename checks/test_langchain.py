"""LangChain's Ollama classes, unchanged, on a store that Ollama wrote."""

import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel

from tests.support.reference import REFERENCE, copy_store
from tests.support.server import pannier_server

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("langchain")
    with pannier_server(copy_store(REFERENCE / "store", folder / "store"), folder) as server:
        yield server.url


@pytest.fixture
def chat(url):
    return ChatOllama(
        base_url=url, model="smol135:q8", temperature=0, num_predict=24, validate_model_on_init=True
    )


def test_invoke_and_stream(chat):
    answer = chat.invoke(QUESTION)
    assert "Paris" in answer.content
    assert answer.usage_metadata["output_tokens"] > 0
    assert "Paris" in "".join(chunk.content for chunk in chat.stream(QUESTION))


def test_structured_output(chat):
    class Verdict(BaseModel):
        is_true: bool

    assert isinstance(chat.with_structured_output(Verdict).invoke("Is ice cold?"), Verdict)


def test_embeddings_find_the_nearest_text(url):
    texts = ["Interest rates rose again", "A kitten naps in the sun", "The soup needs salt"]
    store = InMemoryVectorStore.from_texts(texts, OllamaEmbeddings(base_url=url, model="minilm"))
    assert store.similarity_search("a sleeping cat", k=1)[0].page_content == texts[1]
