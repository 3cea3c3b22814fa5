"""Argument values as models write them."""

import json
import math
from typing import Any, NamedTuple, Self

import msgspec

from pannier.chat.grammar.shapes import KINDS, Document, kind_of
from pannier.chat.parsing.reader import MismatchError
from pannier.core.conversation import Tool
from pannier.core.errors import BadRequestError
from pannier.core.limits import JSON_DEPTH

# Templates that print a value without `tojson` teach the model Python's spelling.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def decode_json(text: str) -> Any:
    """Raises MismatchError unless the text is JSON that can be sent on to a client."""
    try:
        # Not strict, as models put real line breaks in strings.
        value = json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)
        msgspec.json.encode(value)  # Fails on half a surrogate pair.
    except (ValueError, RecursionError, OverflowError):
        raise MismatchError from None
    if _depth(value) > JSON_DEPTH:
        raise MismatchError
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth


def decode_bare(text: str) -> Any:
    text = text.strip()
    return decode_json(_PYTHON_WORDS.get(text, text))


class Parameter(NamedTuple):
    """What a tool's schema says of an argument written without quotes: is 12 a number or text?"""

    kinds: frozenset[str] = KINDS
    # Whether a forced call writes it as JSON, even if it is a string.
    is_json: bool = False

    @classmethod
    def of(cls, tool: Tool, key: str) -> Self:
        document = Document(tool.parameters)
        try:
            schema = document.members(tool.parameters)[key]
            return cls(document.kinds(schema), not document.is_bare_text(schema))
        except (KeyError, BadRequestError):
            return cls()

    def value(self, text: str) -> Any:
        try:
            value = decode_bare(text)
        except MismatchError:
            return text
        if isinstance(value, str):
            return value if self.is_json else text
        return value if kind_of(value) in self.kinds or "string" not in self.kinds else text
