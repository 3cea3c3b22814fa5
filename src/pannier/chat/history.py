"""Reshaping a conversation before a template sees it."""

import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from pannier.core.conversation import Message, ToolCall


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def system_text(messages: Iterable[Message]) -> str:
    return paragraphs(message.content for message in messages if message.role == "system")


def is_continued(messages: Sequence[Message]) -> bool:
    """Whether the model is to carry on with the last message instead of answering it."""
    return bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls


def tag_images(messages: Iterable[Message]) -> list[Message]:
    """Puts `[img-N]` in place of each `[img]`, and before the content for the other images."""
    numbers = itertools.count()
    tagged = []
    for message in messages:
        if message.images:
            lead, content = "", message.content
            for _ in message.images:
                tag = f"[img-{next(numbers)}]"
                if "[img]" in content:
                    content = content.replace("[img]", tag, 1)
                else:
                    lead += tag
            message = replace(message, content=lead + content)
        tagged.append(message)
    return tagged


def merge_neighbours(messages: Iterable[Message]) -> list[Message]:
    """One message for each run of a role. Tool results stay apart."""
    merged: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
            continue
        merged.append(
            Message(
                role,
                content=paragraphs(message.content for message in run),
                thinking=paragraphs(message.thinking for message in run),
                images=tuple(image for message in run for image in message.images),
                tool_calls=tuple(call for message in run for call in message.tool_calls),
            )
        )
    return merged


def link_results(messages: Iterable[Message]) -> list[Message]:
    """Gives every call an id, and every result the id and name of its call.

    OpenAI clients send only ids, Ollama clients only names or nothing, and templates need either.
    """
    numbers = itertools.count()
    unanswered: dict[str, ToolCall] = {}
    linked = []
    for message in messages:
        if message.tool_calls:
            calls = [replace(c, id=c.id or f"call_{next(numbers)}") for c in message.tool_calls]
            unanswered = {call.id: call for call in calls}
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool" and (call := _answered_call(message, unanswered)):
            del unanswered[call.id]
            message = replace(message, tool_call_id=call.id, tool_name=call.name)
        linked.append(message)
    return linked


def _answered_call(result: Message, calls: dict[str, ToolCall]) -> ToolCall | None:
    by_name = (call for call in calls.values() if result.tool_name in ("", call.name))
    return calls.get(result.tool_call_id) or next(by_name, None)
