"""What all tool-call syntaxes share: markup before, between and after the calls."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from pannier.chat.grammar.builder import Grammar
from pannier.chat.parsing.markup import TAG, shared_length, skip, words
from pannier.chat.parsing.reader import SPACE, MismatchError, Reader, Reading
from pannier.chat.parsing.stream import Output
from pannier.core.conversation import Tool, ToolCall

Tools = Mapping[str, Tool]


class CallBody(Protocol):
    """How one call spells its name and arguments."""

    # Whether a call can be told by its own first character, a brace.
    is_object: ClassVar[bool]

    def read(self, reader: Reader, tools: Tools, marker: str) -> Reading[ToolCall]:
        """Raises MismatchError unless a call to one of the tools starts here."""

    def write(self, call: ToolCall) -> str: ...

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        """A Lark expression for the valid calls to the tool."""


@dataclass(frozen=True)
class CallSyntax:
    opening: str
    body: CallBody
    closing: str
    # From the end of one call's body to the start of the next, if not `closing + opening`.
    separator: str = ""

    @functools.cached_property
    def marker(self) -> str:
        """The text that announces a call. Empty if a call is nothing but JSON."""
        opening = self.opening.strip()
        if opening in ("", "["):
            return ""
        tag = TAG.match(opening)
        return tag[0] if tag else opening.splitlines()[0].rstrip()

    @functools.cached_property
    def _joints(self) -> tuple[list[str], list[str], list[str]]:
        """The words that end any call, that lead on to another, and that end the last."""
        closing = words(self.closing)
        separator = words(self.separator or self.closing + self.opening)
        shared = shared_length(closing, separator)
        return closing[:shared], separator[shared:], closing[shared:]

    def write(self, call: ToolCall) -> str:
        return self.opening + self.body.write(call) + self.closing

    def rule(self, grammar: Grammar, tools: Tools) -> str:
        bodies = " | ".join(self.body.rule(grammar, tool) for tool in tools.values())
        return f"{grammar.literal(self.opening)} ({bodies}) {grammar.literal(self.closing)}"

    def read(self, reader: Reader, output: Output, tools: Tools, anywhere: bool) -> Reading[None]:
        """Reads the rest of a reply. Unless `anywhere`, a call counts only at its start."""
        output.content_before_call((yield from reader.span(SPACE)))
        if (yield from self._starts_here(reader)):
            yield from self._read_calls(reader, output, tools)
        markers = (self.marker,) if self.marker and anywhere else ()
        while (yield from reader.stream_until(markers, output.content_before_call)):
            yield from self._read_calls(reader, output, tools)

    def _starts_here(self, reader: Reader) -> Reading[bool]:
        if self.marker:
            return (yield from reader.sees(self.marker))
        return (yield from reader.sees("{")) or (yield from reader.sees("["))

    def _read_calls(self, reader: Reader, output: Output, tools: Tools) -> Reading[None]:
        """Reads a run of calls. The text of one that does not parse goes to the content."""
        call_end, onward, run_end = self._joints
        lead = words(self.opening)
        if not self.marker:
            # A bare call comes alone or in a list, whichever the template shows.
            is_list = yield from reader.sees("[")
            lead, onward, run_end = ["["], [], ["]"] * is_list
        while True:
            reader.record()
            try:
                yield from skip(reader, lead)
                yield from reader.span(SPACE)
                call = yield from self.body.read(reader, tools, self.marker)
            except MismatchError:
                # Reading must move on, even if the marker was not the first word of the lead.
                output.content_before_call(reader.recorded() or reader.take(1))
                return
            reader.recorded()
            output.call(call)
            yield from skip(reader, call_end)
            yield from reader.span(SPACE)
            if not (yield from self._goes_on(reader, onward)):
                break
            lead = [",", ";", *onward]
        yield from skip(reader, run_end)
        yield from reader.span(SPACE)

    def _goes_on(self, reader: Reader, onward: list[str]) -> Reading[bool]:
        # Models join objects with punctuation that their templates often leave out.
        starts = onward[:1] + (["{", ",", ";"] if self.body.is_object else [])
        for start in starts:
            if (yield from reader.sees(start)):
                return True
        return False
