"""The body of /v1/messages, and the request it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from pannier.api.conversation import Part, ToolMode, WireTool, chat_of, message_of, unhonoured_tools
from pannier.api.fields import ModelBody, checked_schema, decode_image, decode_image_url, think_for
from pannier.api.replies import present
from pannier.core.conversation import Message, Think, ToolCall
from pannier.core.errors import BadRequestError
from pannier.core.requests import TextRequest

_NOT_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class Source(msgspec.Struct):
    type: str = ""
    data: str = ""
    url: str = ""


class ContentBlock(msgspec.Struct):
    type: str
    text: str = ""
    # A search result's source is a string.
    source: Source | str = ""

    def decoded(self) -> Part:
        match self.type, self.source:
            case "text", _:
                return self.text
            case "image", Source(type="base64", data=data):
                return decode_image(data)
            case "image", Source(url=url):
                return decode_image_url(url)
            case "document", Source(type="text", data=data):
                return data
        raise BadRequestError(
            f"this {self.type!r} block is not supported; send text, plain-text documents or images"
        )


class MessageBlock(ContentBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[ContentBlock] = ""
    is_error: bool = False

    def tool_result(self) -> Message:
        # Templates have no flag for a failed call, so the text has to say it.
        parts = ["Error:", *_parts(self.content)] if self.is_error else _parts(self.content)
        return message_of("tool", parts, tool_call_id=self.tool_use_id)


class WireMessage(msgspec.Struct):
    role: str
    content: str | list[MessageBlock] = ""

    def decoded(self) -> Iterator[Message]:
        """Tool results sit inside a user message here; a model wants each on its own."""
        role, blocks = self.role.lower(), self.content
        if isinstance(blocks, str):
            yield Message(role, blocks)
            return
        results = [block.tool_result() for block in blocks if block.type == "tool_result"]
        yield from results
        if len(results) < len(blocks):
            yield message_of(
                role,
                [block.decoded() for block in blocks if block.type not in _NOT_CONTENT],
                thinking="".join(block.thinking for block in blocks),
                tool_calls=tuple(
                    ToolCall(b.name, b.input, b.id) for b in blocks if b.type == "tool_use"
                ),
            )


class OfferedTool(msgspec.Struct):
    name: str = ""
    type: str = "custom"
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False

    def decoded(self) -> WireTool:
        kind = "function" if self.type == "custom" else self.type
        return WireTool(self.name, self.description, self.input_schema, self.strict, kind)


class Choice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def decoded(self) -> ToolMode | WireTool:
        return _TOOL_MODES.get(self.type) or WireTool(self.name)


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int = 0


class OutputFormat(msgspec.Struct):
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None
    effort: str = ""


class MessagesBody(ModelBody):
    messages: list[WireMessage] = []
    system: str | list[ContentBlock] = ""
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] = []
    tools: list[OfferedTool] = []
    tool_choice: Choice = msgspec.field(default_factory=Choice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    # The older spelling of `output_config.format`.
    output_format: OutputFormat | None = None

    def request(self) -> TextRequest:
        tools, choice = [tool.decoded() for tool in self.tools], self.tool_choice.decoded()
        parallel = not self.tool_choice.disable_parallel_tool_use
        budget = present(budget_tokens=self.thinking and self.thinking.budget_tokens)
        output = self.output_config.format or self.output_format
        return TextRequest(
            model=self.model,
            options=self.options_over(
                num_predict=self.max_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                stop=self.stop_sequences or None,
            ),
            keep_alive=self.keep_alive_seconds,
            input=chat_of(self._messages(), tools, choice),
            format=checked_schema(output.schema) if output else None,
            think=self._think(),
            think_is_optional=True,
            ignored=(
                *self.unhonoured(),
                *unhonoured_tools(tools, choice, parallel=parallel),
                *budget,
            ),
        )

    def _messages(self) -> list[Message]:
        turns = [message for wire in self.messages for message in wire.decoded()]
        if turns and self.system:
            return [message_of("system", _parts(self.system)), *turns]
        return turns

    def _think(self) -> Think:
        if self.thinking and self.thinking.type == "disabled":
            return False
        return think_for(self.output_config.effort) or (True if self.thinking else None)


def _parts(content: str | list[ContentBlock]) -> list[Part]:
    return [content] if isinstance(content, str) else [block.decoded() for block in content]
