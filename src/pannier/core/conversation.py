"""Messages, tools and tool calls, the same for every API."""

from typing import Any, Literal

import msgspec

Think = bool | Literal["low", "medium", "high", "max"] | None


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class ToolChoice(msgspec.Struct, frozen=True):
    """The reply must be a call: to the named tool, or to any when there is no name."""

    name: str | None = None


class Message(msgspec.Struct, frozen=True):
    role: str
    content: str = ""
    thinking: str = ""
    images: tuple[bytes, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""
