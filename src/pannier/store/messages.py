"""The JSON form in which a model stores its example conversation."""

from typing import Any

import msgspec

from pannier.core.conversation import Message, ToolCall


class _Function(msgspec.Struct):
    name: str = ""
    arguments: dict[str, Any] | None = None


class _Call(msgspec.Struct, omit_defaults=True):
    function: _Function
    id: str = ""


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str
    thinking: str = ""
    images: list[bytes] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str = ""
    tool_call_id: str = ""


def encode_messages(messages: tuple[Message, ...]) -> bytes:
    def stored(message: Message) -> _Message:
        calls = [_Call(_Function(c.name, c.arguments), c.id) for c in message.tool_calls]
        lists: dict[str, Any] = {
            "images": list(message.images) or None,
            "tool_calls": calls or None,
        }
        return _Message(**msgspec.structs.asdict(message) | lists)

    return msgspec.json.encode([stored(message) for message in messages])


def decode_messages(raw: bytes) -> tuple[Message, ...]:
    def plain(message: _Message) -> Message:
        calls = tuple(
            ToolCall(call.function.name, call.function.arguments or {}, call.id)
            for call in message.tool_calls or ()
        )
        images = tuple(message.images or ())
        changed: dict[str, Any] = {
            "role": message.role.lower(),
            "images": images,
            "tool_calls": calls,
        }
        return Message(**msgspec.structs.asdict(message) | changed)

    return tuple(map(plain, msgspec.json.decode(raw, type=list[_Message] | None) or ()))
