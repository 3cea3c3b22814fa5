"""Llama 3 files from before GGUF named a pre-tokenizer."""

from pannier.formats.dialects.dialect import Dialect
from pannier.formats.dialects.draft import Draft
from pannier.formats.gguf import Header

# Only Llama 3's vocabulary has it here. llama.cpp finds it by its text and stops at it.
_END_OF_TURN = 128009


def recognises(header: Header) -> bool:
    unnamed = header.metadata.get("tokenizer.ggml.pre", "") in ("", "default")
    return unnamed and header.token_text(_END_OF_TURN) == "<|eot_id|>"


def text(model: Draft) -> None:
    model.name_pre_tokenizer("llama-bpe")


DIALECT = Dialect(("llama",), text, recognises)
