"""snowflake-arctic-embed2, whose character map is stored as base64, one letter to a string."""

import base64

from pannier.formats.dialects.dialect import Dialect
from pannier.formats.dialects.draft import Draft
from pannier.formats.gguf import Header
from pannier.formats.values import Array, Kind

_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def recognises(header: Header) -> bool:
    field = header.fields.get(_CHARACTER_MAP)
    return isinstance(field, Array) and field.kind is Kind.STRING


def text(model: Draft) -> None:
    data = base64.b64decode("".join(model[_CHARACTER_MAP]), validate=True)
    model.set(_CHARACTER_MAP, Array(Kind.UINT8, len(data), data))


DIALECT = Dialect(("bert",), text, recognises)
