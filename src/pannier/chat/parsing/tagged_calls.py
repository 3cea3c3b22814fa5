"""Calls that put each argument between tags, with strings left unquoted."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from pannier.chat.grammar.builder import Grammar
from pannier.chat.parsing.calls import Tools
from pannier.chat.parsing.markup import skip, words
from pannier.chat.parsing.reader import SPACE, MismatchError, Reader, Reading
from pannier.chat.parsing.values import Parameter
from pannier.core.conversation import Tool, ToolCall


@dataclass(frozen=True)
class TaggedCall:
    """NAME after_name (before_key KEY before_value VALUE after_value)* end"""

    after_name: str
    before_key: str
    before_value: str
    after_value: str
    end: str
    is_object: ClassVar[bool] = False

    def read(self, reader: Reader, tools: Tools, marker: str) -> Reading[ToolCall]:
        key_start, end = self.before_key.strip(), words(self.end)[0]
        name_ends = words(self.after_name)[:1] or [key_start, end]
        name = (yield from reader.until(*name_ends, marker)).strip()
        if name not in tools:
            raise MismatchError
        yield from skip(reader, words(self.after_name))
        arguments = {}
        while True:
            yield from reader.span(SPACE)
            if not (yield from reader.accept(key_start)):
                break
            key = yield from self._read_key(reader)
            arguments[key] = yield from self._read_value(reader, Parameter.of(tools[name], key))
        yield from reader.expect(end)
        return ToolCall(name, arguments)

    def _read_key(self, reader: Reader) -> Reading[str]:
        between = words(self.before_value)
        key = yield from reader.until(between[0])
        if "=" in self.before_value and between[-1].endswith(">"):
            # The rest of the tag is attributes, which vary with the value's type.
            yield from reader.until(">")
            reader.take(1)
        else:
            yield from skip(reader, between)
        return key.strip()

    def _read_value(self, reader: Reader, parameter: Parameter) -> Reading[Any]:
        after = words(self.after_value)
        text = yield from reader.span(SPACE)
        # A string inside JSON may hold the closing tag.
        if parameter.is_json and (yield from reader.sees('"')):
            text += yield from reader.json_string()
        elif parameter.is_json and ((yield from reader.sees("{")) or (yield from reader.sees("["))):
            text += yield from reader.json_container()
        text += yield from reader.until(after[0])
        yield from skip(reader, after)
        # Only the whitespace that the template adds is markup. The rest is the value's.
        text = text.removeprefix(self.before_value[len(self.before_value.rstrip()) :])
        return parameter.value(text.removesuffix(self.after_value.partition(after[0])[0]))

    def write(self, call: ToolCall) -> str:
        arguments = (
            self.before_key + key + self.before_value + _bare(value) + self.after_value
            for key, value in call.arguments.items()
        )
        return call.name + self.after_name + "".join(arguments) + self.end

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        def argument(key: str, schema: Any) -> str:
            head = grammar.literal(self.before_key + key + self.before_value)
            after = grammar.literal(self.after_value)
            text = grammar.bare_text(tool, schema, self.after_value)
            return f"{head} {text or f'{grammar.member(tool, schema)} {after}'}"

        head = grammar.literal(tool.name + self.after_name)
        return f"{head} {grammar.each_argument(tool, argument)} {grammar.literal(self.end)}"


def _bare(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    )
