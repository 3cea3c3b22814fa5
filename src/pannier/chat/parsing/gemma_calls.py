"""Gemma 4's calls: JSON's shape, but with bare keys and a special token for a quotation mark."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pannier.chat.grammar.builder import Grammar
from pannier.chat.parsing.calls import Tools
from pannier.chat.parsing.reader import SPACE, MismatchError, Reader, Reading
from pannier.chat.parsing.values import decode_bare, decode_json
from pannier.core.conversation import Tool, ToolCall
from pannier.core.limits import JSON_DEPTH

_BARE_VALUE = re.compile(r"[\w.+-]*")


@dataclass(frozen=True)
class GemmaCall:
    quote: str = '<|"|>'
    is_object: ClassVar[bool] = False

    def read(self, reader: Reader, tools: Tools, marker: str) -> Reading[ToolCall]:
        name = (yield from reader.until("{", marker)).strip()
        if name not in tools or not (yield from reader.sees("{")):
            raise MismatchError
        return ToolCall(name, (yield from self._value(reader, 0)))

    def _value(self, reader: Reader, depth: int) -> Reading[Any]:
        if depth > JSON_DEPTH:
            raise MismatchError
        yield from reader.span(SPACE)
        if (yield from reader.accept("{")):
            return dict((yield from _items(reader, "}", lambda: self._member(reader, depth))))
        if (yield from reader.accept("[")):
            return (yield from _items(reader, "]", lambda: self._value(reader, depth + 1)))
        if (text := (yield from self._string(reader))) is not None:
            return text
        return decode_bare((yield from reader.span(_BARE_VALUE)))

    def _member(self, reader: Reader, depth: int) -> Reading[tuple[str, Any]]:
        if (key := (yield from self._string(reader))) is None:
            key = (yield from reader.until(":", "}")).strip()
        yield from reader.span(SPACE)
        yield from reader.expect(":")
        return key, (yield from self._value(reader, depth + 1))

    def _string(self, reader: Reader) -> Reading[str | None]:
        if (yield from reader.accept(self.quote)):
            text = yield from reader.until(self.quote)
            reader.take(len(self.quote))
            return text
        if (yield from reader.sees('"')):
            return str(decode_json((yield from reader.json_string())))
        return None

    def write(self, call: ToolCall) -> str:
        return call.name + self.spell(call.arguments)

    def spell(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            return "{" + ",".join(f"{key}:{self.spell(value[key])}" for key in keys) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.spell, value)) + "]"
        return json.dumps(value)

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        def argument(key: str, schema: Any) -> str:
            if text := grammar.bare_text(tool, schema, self.quote):
                return f"{grammar.literal(f'{key}:{self.quote}')} {text}"
            return f"{grammar.literal(f'{key}:')} {grammar.member(tool, schema)}"

        arguments = grammar.each_argument(tool, argument, joined_by=",")
        return f"{grammar.literal(tool.name + '{')} {arguments} {grammar.literal('}')}"


def _items(reader: Reader, end: str, read_item: Callable[[], Reading[Any]]) -> Reading[list[Any]]:
    items: list[Any] = []
    while True:
        yield from reader.span(SPACE)
        if (yield from reader.accept(end)):
            return items
        if items:
            yield from reader.expect(",")
            yield from reader.span(SPACE)
        items.append((yield from read_item()))
