"""Qwen3-Coder, Qwen3-VL and Qwen3.5: ChatML, with tools as JSON or as XML."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from pannier.chat.history import is_continued, paragraphs, system_text
from pannier.chat.parsing.calls import CallSyntax
from pannier.chat.parsing.named import HERMES, QWEN_XML
from pannier.chat.templates.jinja import tool_json
from pannier.core.conversation import Message, Think, Tool

_CODER_SYSTEM = (
    "You are Qwen, a helpful AI assistant that can interact with a computer to solve tasks."
)
_JSON_GUIDE = """\
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
%s
</tools>

For each function call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""
_XML_GUIDE = """\
# Tools

You have access to the following functions:

<tools>
%s
</tools>

If you choose to call a function ONLY reply in the following format with NO suffix:

<tool_call>
<function=example_function_name>
<parameter=example_parameter_1>
value_1
</parameter>
<parameter=example_parameter_2>
This is the value for the second parameter
that can span
multiple lines
</parameter>
</function>
</tool_call>

<IMPORTANT>
Reminder:
- Function calls MUST follow the specified format: an inner <function=...></function> block must \
be nested within <tool_call></tool_call> XML tags
- Required parameters MUST be specified
- You may provide optional reasoning for your function call in natural language BEFORE the \
function call, but NOT after
- If there is no function call available, answer the question like normal with your current \
knowledge and do not tell the user about function calls
</IMPORTANT>"""


def render_coder(messages: Sequence[Message], tools: Sequence[Tool], think: Think) -> str:
    def answer(message: Message, _is_current: bool) -> str:
        if not message.tool_calls:
            return message.content
        return (message.content and message.content + "\n") + "\n" + _calls(QWEN_XML, message)

    system = system_text(messages)
    if tools:
        listed = "\n".join(line for tool in tools for line in _xml_tool(tool))
        system = paragraphs((system or _CODER_SYSTEM, _XML_GUIDE % listed))
    return _chatml(system, [m for m in messages if m.role != "system"], answer, cue="")


def render_vl(
    messages: Sequence[Message], tools: Sequence[Tool], think: Think, *, thinks: bool
) -> str:
    thinks = thinks and think is not False

    def answer(message: Message, is_current: bool) -> str:
        thought = _thought(message) if thinks and is_current and message.thinking else ""
        return thought + "\n".join(filter(None, (message.content, _calls(HERMES, message))))

    system, rest = _leading_system(messages)
    system = paragraphs((system, _JSON_GUIDE % _json_tools(tools) if tools else ""))
    return _chatml(system, rest, answer, cue="<think>\n" if thinks else "")


def render_35(messages: Sequence[Message], tools: Sequence[Tool], think: Think) -> str:
    thinks = think is not False

    def answer(message: Message, is_current: bool) -> str:
        thought = _thought(message) if thinks and is_current else ""
        return thought + paragraphs((message.content, _calls(QWEN_XML, message)))

    system, rest = _leading_system([replace(m, content=m.content.strip()) for m in messages])
    system = paragraphs((_XML_GUIDE % _json_tools(tools) if tools else "", system))
    return _chatml(system, rest, answer, cue="<think>\n" if thinks else "<think>\n\n</think>\n\n")


def _chatml(
    system: str, messages: Sequence[Message], answer: Callable[[Message, bool], str], cue: str
) -> str:
    """`answer` is told whether a message follows the last question, as only those keep thoughts."""
    question = max((n for n, m in enumerate(messages) if m.role == "user"), default=-1)
    turns = [("system", [system])] if system else []
    for index, message in enumerate(messages):
        if message.role == "assistant":
            turns.append(("assistant", [answer(message, index > question)]))
        elif message.role != "tool":
            turns.append((message.role, [message.content]))
        else:
            if index == 0 or messages[index - 1].role != "tool":
                turns.append(("user", []))
            turns[-1][1].append(f"<tool_response>\n{message.content}\n</tool_response>")
    if not is_continued(messages):
        turns.append(("assistant", [cue]))
    return "<|im_end|>\n".join("\n".join((f"<|im_start|>{role}", *lines)) for role, lines in turns)


def _leading_system(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    if messages and messages[0].role == "system":
        return messages[0].content, messages[1:]
    return "", messages


def _thought(message: Message) -> str:
    return f"<think>\n{message.thinking.strip()}\n</think>\n\n"


def _calls(syntax: CallSyntax, message: Message) -> str:
    return "\n".join(map(syntax.write, message.tool_calls))


def _json_tools(tools: Sequence[Tool]) -> str:
    return "\n".join(json.dumps(tool_json(tool), ensure_ascii=False) for tool in tools)


def _xml_tool(tool: Tool) -> Iterator[str]:
    yield "<function>"
    yield from _elements({"name": tool.name, "description": tool.description})
    yield "<parameters>"
    members = tool.parameters.get("properties")
    for name, schema in members.items() if isinstance(members, dict) else ():
        yield "<parameter>"
        keywords = schema if isinstance(schema, dict) else {}
        yield from _elements({"name": name, "type": "", "description": "", **keywords})
        yield "</parameter>"
    yield from _elements({**tool.parameters, "type": "", "properties": ""})
    yield "</parameters>"
    yield "</function>"


def _elements(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        if value:
            yield f"<{key}>{value}</{key}>"
