"""Giving a conversation to a Jinja template in the form that this template expects."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pannier.chat.history import is_continued, link_results, merge_neighbours
from pannier.chat.templates import probes
from pannier.chat.templates.repairs import REPAIRS, Repair
from pannier.core.conversation import Message, Think, Tool, ToolCall
from pannier.core.errors import BadRequestError

_IMAGE_TAG = re.compile(r"(\[img-\d+\])")
# Marks a place in the output. Random, so that no message holds it.
_MARK = f"mark{secrets.token_hex(12)}"


class JinjaTemplate:
    """Learns the template's habits from probes when made, and never changes after that."""

    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        # Imported on first use to keep it out of start-up.
        from pannier.chat.templates.jinja_engine import JinjaProgram

        self.source = source
        self._program = JinjaProgram(source)
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._content_as_parts = self._thinking_as_part = self._arguments_as_text = False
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
        def shows(text: str, *messages: Message) -> bool:
            return text in probes.attempt(lambda: self.transcript(messages, (), True))

        # Each other form is kept only if the usual one fails and it works.
        if not shows(probes.USER.content, probes.USER):
            self._content_as_parts = True
            # Not an attempt: a template that fails both ways is unusable, and this says why.
            if probes.USER.content not in self.transcript([probes.USER], (), True):
                raise BadRequestError(
                    "the model's chat template leaves out the user's message; "
                    "give the model a TEMPLATE in a Modelfile"
                )
            self._image_placeholder = self._find_image_placeholder()
        if not shows(probes.THOUGHT, probes.USER, probes.THOUGHTFUL):
            self._thinking_as_part = True
            text = probes.attempt(
                lambda: self.transcript([probes.USER, probes.THOUGHTFUL], (), True)
            )
            self._thinking_as_part = probes.THOUGHT in text and repr(probes.THOUGHT) not in text
        call = (probes.USER, probes.calling(probes.CALL))
        if not shows(probes.VALUE, *call) or shows(repr(probes.CALL.arguments), *call):
            self._arguments_as_text = True
            self._arguments_as_text = shows(json.dumps(probes.CALL.arguments), *call)

    def _find_image_placeholder(self) -> str:
        before, after = probes.USER.content, probes.OTHER_USER.content
        content = [_text_part(before), {"type": "image"}, _text_part(after)]
        variables = {"messages": [{"role": "user", "content": content}], **self._tokens}
        found = re.search(
            f"{before}(.*){after}", probes.attempt(lambda: self._program.run(variables)), re.DOTALL
        )
        return found[1].strip() if found else ""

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
        variables: dict[str, Any] = {
            "messages": [self._message(message) for message in messages],
            "tools": [tool_json(tool) for tool in tools] or None,
            "add_generation_prompt": cue,
            **self._tokens,
        }
        if think is not None:
            variables["enable_thinking"] = variables["thinking"] = bool(think)
        if isinstance(think, str):
            variables["reasoning_effort"] = "high" if think == "max" else think
        prompt = self._program.run(variables)
        return self._with_image_tags(prompt, messages) if self._image_placeholder else prompt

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
        as_text = self._arguments_as_text
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if message.thinking and self._thinking_as_part:
            return [{"type": "thinking", "thinking": message.thinking}, _text_part(message.content)]
        if not self._content_as_parts:
            return message.content
        if not self._image_placeholder:
            return [_text_part(message.content)]
        # A placeholder that the user wrote is hidden until the template's own are replaced.
        text = message.content.replace(self._image_placeholder, _MARK[::-1])
        pieces = _IMAGE_TAG.split(text) if message.images else [text]
        parts = [{"type": "image"} if n % 2 else _text_part(p) for n, p in enumerate(pieces) if p]
        return parts or [_text_part("")]

    def _with_image_tags(self, prompt: str, messages: Sequence[Message]) -> str:
        tags = [tag for m in messages if m.images for tag in _IMAGE_TAG.findall(m.content)]
        first, *rest = prompt.split(self._image_placeholder)
        if len(rest) != len(tags):
            raise BadRequestError(
                "the model's chat template has no place for one of these images; "
                "attach images to user messages"
            )
        prompt = first + "".join(tag + text for tag, text in zip(tags, rest, strict=True))
        return prompt.replace(_MARK[::-1], self._image_placeholder)


def tool_json(tool: Tool) -> dict[str, Any]:
    """A tool in the form that models are trained on, which is OpenAI's."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
