"""Calls whose arguments are a JSON object, with the name inside a wrapper or in front."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from pannier.chat.grammar.builder import Grammar
from pannier.chat.parsing.calls import Tools
from pannier.chat.parsing.reader import MismatchError, Reader, Reading
from pannier.chat.parsing.values import decode_json
from pannier.core.conversation import Tool, ToolCall

_NAME_KEYS = ("name", "tool_name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class ObjectCall:
    """`{"name": "f", "arguments": {...}}` and its relatives."""

    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    is_object: ClassVar[bool] = True

    def read(self, reader: Reader, tools: Tools, marker: str) -> Reading[ToolCall]:
        # After a real marker, models add code fences or brackets of their own.
        head = (yield from reader.until("{", marker)) if marker else ""
        value = yield from _read_object(reader)
        if call := _unwrap(value, tools):
            return call
        return ToolCall(find_name(head, tools), value)

    def write(self, call: ToolCall) -> str:
        head = self.before_name + call.name + self.before_arguments
        return head + json.dumps(call.arguments, ensure_ascii=False) + self.after_arguments

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        name = json.dumps(tool.name, ensure_ascii=False)[1:-1]
        head = grammar.literal(self.before_name + name + self.before_arguments)
        return f"{head} {grammar.arguments(tool)} {grammar.literal(self.after_arguments)}"


@dataclass(frozen=True)
class NamedCall:
    """`f[ARGS]{...}` and its relatives."""

    before_arguments: str
    is_object: ClassVar[bool] = False

    def read(self, reader: Reader, tools: Tools, marker: str) -> Reading[ToolCall]:
        head = yield from reader.until("{", marker)
        value = yield from _read_object(reader)
        if not head.strip() and (call := _unwrap(value, tools)):
            return call
        return ToolCall(find_name(head, tools), value)

    def write(self, call: ToolCall) -> str:
        return call.name + self.before_arguments + json.dumps(call.arguments, ensure_ascii=False)

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        return f"{grammar.literal(tool.name + self.before_arguments)} {grammar.arguments(tool)}"


def find_name(text: str, tools: Tools) -> str:
    """The earliest, then longest, offered name that stands in the text as a word of its own."""
    places = (
        (found.start(), -len(name), name)
        for name in tools
        if name in text and (found := re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))
    )
    if (best := min(places, default=None)) is None:
        raise MismatchError
    return best[2]


def _read_object(reader: Reader) -> Reading[dict[str, Any]]:
    if not (yield from reader.sees("{")):
        raise MismatchError
    value: dict[str, Any] = decode_json((yield from reader.json_container()))
    return value


def _unwrap(value: dict[str, Any], tools: Tools) -> ToolCall | None:
    if isinstance(value.get("function"), dict):
        value = value["function"]
    names = (value.get(key) for key in _NAME_KEYS)
    if name := next((n for n in names if isinstance(n, str) and n in tools), None):
        given = [value[key] for key in _ARGUMENT_KEYS if key in value]
        if not given and value.keys() - {*_NAME_KEYS, "type", "id"}:
            # The other keys may be meant as arguments, and must not be lost.
            return None
        arguments = given[0] if given and given[0] is not None else {}
    elif len(value) == 1 and value.keys() <= tools.keys():
        ((name, arguments),) = value.items()
    else:
        return None
    if isinstance(arguments, str):
        arguments = decode_json(arguments)
    return ToolCall(name, arguments) if isinstance(arguments, dict) else None
