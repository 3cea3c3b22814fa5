"""Ollama's three ways of running a Go template: insert, messages and legacy."""

from collections.abc import Iterator, Sequence
from typing import Any

from pannier.chat.history import merge_neighbours, paragraphs, system_text
from pannier.chat.templates.budget import budget, metered
from pannier.chat.templates.go_values import message_value, tools_value
from pannier.core.conversation import Message, Think, Tool

_TURN_FIELDS = {"system": "System", "user": "Prompt", "assistant": "Response"}


class GoTemplate:
    def __init__(self, source: str) -> None:
        # gotpl takes a tenth of a second to import, which start-up need not wait for.
        from pannier.chat.templates.go_engine import GoProgram

        self._program = GoProgram(source)
        if self._program.names.isdisjoint({"Messages", "Response"}):
            self._program = GoProgram(source + "{{ .Response }}")
        self.names = self._program.names

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], think: Think) -> str:
        messages = merge_neighbours(messages)
        values = _common_values(think) | {"Tools": tools_value(tools)}
        if "Messages" not in self.names:
            return self._render_turns(list(_turns(messages)), values)
        values["System"] = system_text(messages)
        values["Messages"] = [message_value(message) for message in messages]
        with metered((values, [tool.parameters for tool in tools])):
            return self._program.run(values)

    def _render_turns(self, turns: list[dict[str, str]], values: dict[str, Any]) -> str:
        texts, length = [], 0
        with metered((values, turns)):
            for turn in turns:
                texts.append(self._program.run(values | turn, cut_after_response=turn is turns[-1]))
                length += len(texts[-1])
                budget().expect(length)
        return "".join(texts)

    def render_insert(self, prompt: str, suffix: str) -> str:
        values = _common_values(None) | {"Prompt": prompt, "Suffix": suffix}
        with metered(values):
            return self._program.run(values)

    def call_marker(self) -> str:
        return self._program.first_text_if("ToolCalls").partition("{")[0].strip()

    def thinking_tags(self) -> tuple[str, str] | None:
        return self._program.text_around("Thinking", inside_range_of="Messages")


def check_go_template(text: str) -> None:
    """Raises BadRequestError if the text is not a Go template."""
    GoTemplate(text)


def _common_values(think: Think) -> dict[str, Any]:
    return {
        **dict.fromkeys(("System", "Prompt", "Response", "Suffix"), ""),
        "Think": bool(think),
        "ThinkLevel": "medium" if think is True else think or "",
        "IsThinkSet": think is not None,
    }


def _turns(messages: Sequence[Message]) -> Iterator[dict[str, str]]:
    """Groups messages as system, user, assistant. A role out of that order starts a new turn."""
    order = list(_TURN_FIELDS.values())
    turn: dict[str, str] = {}
    for message in messages:
        if not (field := _TURN_FIELDS.get(message.role)):
            continue
        if any(turn.get(later) for later in order[order.index(field) + 1 :]):
            yield turn
            turn = {}
        # A skipped tool message can leave two of one role side by side.
        turn[field] = paragraphs((turn.get(field, ""), message.content))
    yield turn
