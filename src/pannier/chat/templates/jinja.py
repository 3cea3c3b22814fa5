"""Giving a conversation to a Jinja template in the form that this template expects."""

import enum
import json
import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pannier.chat.history import is_continued, link_results, merge_neighbours
from pannier.chat.templates import probes
from pannier.chat.templates.repairs import REPAIRS, Repair, with_names_in_ids
from pannier.core.conversation import Message, Think, Tool, ToolCall
from pannier.core.errors import BadRequestError

_IMAGE_TAG = re.compile(r"(\[img-\d+\])")
# Marks a place in the output. Random, so that no message holds it.
_MARK = f"mark{secrets.token_hex(12)}"


class _Form(enum.Enum):
    """Unusual ways in which a template wants its variables."""

    EMPTY_TOOLS = "an empty list of tools, instead of none"
    CONTENT_PARTS = "content as a list of text and image parts"
    THINKING_PART = "thinking as a part of the content"
    ARGUMENTS_AS_TEXT = "arguments as a JSON string"
    NAME_IN_ID = "ids of the form functions.NAME:INDEX"


class JinjaTemplate:
    """Learns the template's habits from probes when made, and never changes after that."""

    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        # Imported on first use to keep it out of start-up.
        from pannier.chat.templates.jinja_engine import JinjaProgram

        self.source, self.eos = source, eos
        self._program = JinjaProgram(source)
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._forms: set[_Form] = set()
        self._image_placeholder = ""
        self._repairs: list[Repair] = []
        self._learn_forms()
        self._learn_repairs()

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], think: Think) -> str:
        messages = link_results(merge_neighbours(messages))
        for repair in self._repairs:
            messages = repair.rewrite(messages)
        if not is_continued(messages):
            return self._run(messages, tools, think, cue=True)
        *earlier, last = messages
        if not last.content and not last.thinking:
            return self._run(earlier, tools, think, cue=True)
        marked = replace(last, content=last.content + _MARK)
        prompt, found, _ = self._run([*earlier, marked], tools, think, cue=False).partition(_MARK)
        return prompt if found else self._run(earlier, tools, think, cue=True) + last.content

    def transcript(self, messages: Sequence[Message], tools: Sequence[Tool], think: Think) -> str:
        """The messages as they are, all finished, with no cue for a reply."""
        return self._run(messages, tools, think, cue=False)

    def _learn_forms(self) -> None:
        def text(*messages: Message) -> str:
            return probes.attempt(lambda: self.transcript([probes.USER, *messages], (), True))

        def shows_thought() -> bool:
            prompt = text(probes.THOUGHTFUL)
            return probes.THOUGHT in prompt and repr(probes.THOUGHT) not in prompt

        def shows_arguments() -> bool:
            prompt = text(probes.calling(probes.CALL))
            return probes.VALUE in prompt and repr(probes.CALL.arguments) not in prompt

        self._adopt(_Form.EMPTY_TOOLS, lambda: bool(text()))
        self._adopt(_Form.CONTENT_PARTS, lambda: probes.USER.content in text())
        # Not an attempt: a template that still fails is unusable, and its error says why.
        if probes.USER.content not in self.transcript([probes.USER], (), True):
            raise BadRequestError(
                "the model's chat template leaves out the user's message; "
                "give the model a TEMPLATE in a Modelfile"
            )
        self._image_placeholder = self._find_image_placeholder()
        self._adopt(_Form.THINKING_PART, shows_thought)
        self._adopt(_Form.ARGUMENTS_AS_TEXT, shows_arguments)
        self._adopt(_Form.NAME_IN_ID, lambda: probes.CALL.name in text(probes.calling(probes.CALL)))

    def _adopt(self, form: _Form, works: Callable[[], bool]) -> None:
        """Keeps an unusual form only if the usual one fails and it works."""
        if not works():
            self._forms.add(form)
            if not works():
                self._forms.remove(form)

    def _find_image_placeholder(self) -> str:
        before, after = probes.USER.content, probes.OTHER_USER.content
        content = [_text_part(before), {"type": "image"}, _text_part(after)]
        variables = {"messages": [{"role": "user", "content": content}], **self._tokens}
        found = re.search(
            f"{before}(.*){after}", probes.attempt(lambda: self._program.run(variables)), re.DOTALL
        )
        # A template that takes only strings prints the list as Python would.
        return found[1].strip() if found and "'type'" not in found[1] else ""

    def _learn_repairs(self) -> None:
        for repair in REPAIRS:
            render = partial(self.render, repair.probe, (), True)
            if not probes.shows(probes.attempt(render), repair.probe):
                self._repairs.append(repair)
                if not probes.shows(probes.attempt(render), repair.probe):
                    self._repairs.pop()

    def _run(
        self, messages: Sequence[Message], tools: Sequence[Tool], think: Think, *, cue: bool
    ) -> str:
        if _Form.NAME_IN_ID in self._forms:
            messages = with_names_in_ids(messages)
        lists_tools = tools or _Form.EMPTY_TOOLS in self._forms
        variables: dict[str, Any] = {
            "messages": [self._message(message) for message in messages],
            "tools": [tool_json(tool) for tool in tools] if lists_tools else None,
            "add_generation_prompt": cue,
            **self._tokens,
        }
        if think is not None:
            variables["enable_thinking"] = variables["thinking"] = bool(think)
        if isinstance(think, str):
            variables["reasoning_effort"] = "high" if think == "max" else think
        return self._run_with_images(variables, messages) or self._program.run(variables)

    def _run_with_images(self, variables: dict[str, Any], messages: Sequence[Message]) -> str:
        """Lets the template lay images out, then puts our tags in place of its placeholders.

        Empty if that cannot be done for certain. The tags then go through as plain text.
        """
        tags = [tag for m in messages if m.images for tag in _IMAGE_TAG.findall(m.content)]
        if not tags or not self._image_placeholder:
            return ""
        entries = [
            entry | {"content": _parts(message.content)} if message.images else entry
            for entry, message in zip(variables["messages"], messages, strict=True)
        ]
        prompt = probes.attempt(lambda: self._program.run(variables | {"messages": entries}))
        first, *rest = prompt.split(self._image_placeholder)
        if len(rest) != len(tags):
            return ""
        return first + "".join(tag + text for tag, text in zip(tags, rest, strict=True))

    def _message(self, message: Message) -> dict[str, Any]:
        # Templates test for the presence of keys, so empty ones are left out.
        entry: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        if message.thinking:
            entry["reasoning_content"] = entry["thinking"] = message.thinking
        if message.tool_calls:
            entry["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if message.role == "tool":
            entry |= {"name": message.tool_name, "tool_call_id": message.tool_call_id}
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        as_text = _Form.ARGUMENTS_AS_TEXT in self._forms
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if message.thinking and _Form.THINKING_PART in self._forms:
            return [{"type": "thinking", "thinking": message.thinking}, _text_part(message.content)]
        if _Form.CONTENT_PARTS in self._forms:
            return [_text_part(message.content)]
        return message.content


def tool_json(tool: Tool) -> dict[str, Any]:
    """A tool in the form that models are trained on, which is OpenAI's."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _parts(content: str) -> list[dict[str, str]]:
    pieces = enumerate(_IMAGE_TAG.split(content))
    return [{"type": "image"} if n % 2 else _text_part(piece) for n, piece in pieces if piece]
