"""/v1/responses, without state: each request carries the whole conversation."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from pannier.api.conversation import (
    ToolMode,
    WireTool,
    arguments_of,
    chat_of,
    message_of,
    unhonoured_tools,
)
from pannier.api.endpoint import Call, Reply
from pannier.api.fields import TopLogprobs, think_for
from pannier.api.openai.requests import (
    Content,
    Reasoning,
    ResponseFormat,
    SampledBody,
    WirePart,
    parts_of,
)
from pannier.api.openai.response_writer import ResponseWriter
from pannier.api.replies import Json, present
from pannier.core.conversation import Message, ToolCall
from pannier.core.errors import BadRequestError
from pannier.core.requests import TextRequest

_NEED_STATE = ("previous_response_id", "conversation", "background", "prompt")


class Item(msgspec.Struct):
    type: str = "message"
    role: str = "user"
    content: Content = ""
    summary: list[WirePart] = []
    call_id: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""
    output: Content = ""

    def decoded(self) -> Message:
        match self.type:
            case "message":
                return message_of(self.role.lower(), parts_of(self.content))
            case "reasoning":
                thought = message_of("", parts_of(self.content or self.summary)).content
                return Message("assistant", thinking=thought)
            case "function_call":
                call = ToolCall(self.name, arguments_of(self.arguments), self.call_id)
                return Message("assistant", tool_calls=(call,))
            case "function_call_output":
                return message_of("tool", parts_of(self.output), tool_call_id=self.call_id)
        raise BadRequestError(
            f"input items of type {self.type!r} are not supported; "
            "send message, reasoning, function_call and function_call_output items"
        )


class Text(msgspec.Struct):
    format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    verbosity: str = ""


class ResponsesBody(SampledBody):
    input: str | list[Item] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[WireTool] = []
    tool_choice: ToolMode | WireTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    text: Text = msgspec.field(default_factory=Text)
    truncation: Literal["auto", "disabled"] = "auto"
    include: list[str] = []
    top_logprobs: TopLogprobs = 0

    def request(self) -> TextRequest:
        for name in _NEED_STATE:
            if self.unknown_fields.get(name):
                raise BadRequestError(
                    f"{name} is not supported, since no response is stored; "
                    "send the whole conversation in `input`"
                )
        tools, choice = self.tools, self.tool_choice
        ignored = unhonoured_tools(tools, choice, parallel=self.parallel_tool_calls)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return TextRequest(
            model=self.model,
            options=self.sampling(self.max_output_tokens),
            keep_alive=self.keep_alive_seconds,
            input=chat_of(self._messages(), tools, choice),
            format=self.text.format.decoded(),
            think=think_for(self.reasoning.effort),
            top_logprobs=self.top_logprobs if wants_logprobs else None,
            truncate=self.truncation == "auto",
            ignored=(*self.unhonoured(), *ignored, *present(verbosity=self.text.verbosity)),
        )

    def echoed(self) -> Json:
        choice = self.tool_choice
        return {
            "model": self.model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "truncation": self.truncation,
            "top_logprobs": self.top_logprobs,
            "frequency_penalty": self.frequency_penalty or 0,
            "presence_penalty": self.presence_penalty or 0,
            "text": {"format": _echoed_format(self.text.format)},
            "reasoning": {"effort": self.reasoning.effort or None, "summary": None},
            "background": False,
            "service_tier": "default",
            "max_tool_calls": None,
            "prompt_cache_key": self.unknown_fields.get("prompt_cache_key"),
            "safety_identifier": self.unknown_fields.get("safety_identifier"),
            "store": False,
            "previous_response_id": None,
            "metadata": self.unknown_fields.get("metadata", {}),
            "parallel_tool_calls": self.parallel_tool_calls,
            "tools": [_echoed_tool(tool) for tool in self.tools if tool.is_function],
            "tool_choice": choice if isinstance(choice, str) else _reference(choice),
        }

    def _messages(self) -> list[Message]:
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        system = [Message("system", self.instructions)] if self.instructions else []
        return system + _turns(item.decoded() for item in items)


async def create(call: Call) -> Reply:
    body = call.decode(ResponsesBody)
    return await ResponseWriter(body.echoed()).answer(call, body.request(), body.stream)


def _turns(messages: Iterable[Message]) -> list[Message]:
    """One turn of the model comes back as several items: its thinking, its text, each call."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1].role == message.role == "assistant":
            earlier = turns.pop()
            message = Message(
                "assistant",
                "\n\n".join(filter(None, (earlier.content, message.content))),
                earlier.thinking + message.thinking,
                earlier.images + message.images,
                earlier.tool_calls + message.tool_calls,
            )
        turns.append(message)
    return turns


def _echoed_format(format: ResponseFormat) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    named = format.json_schema or format
    return {"type": format.type, "name": named.name, "schema": named.schema}


def _reference(tool: WireTool) -> Json:
    return {"type": "function", "name": tool.definition.name}


def _echoed_tool(tool: WireTool) -> Json:
    function = tool.definition
    return _reference(tool) | {
        "description": function.description,
        "parameters": function.parameters,
        "strict": function.strict,
    }
