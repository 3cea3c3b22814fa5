"""Choosing how a model is prompted and how its replies are read."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pannier.chat.history import tag_images
from pannier.chat.parsing.calls import CallSyntax
from pannier.chat.parsing.harmony import HARMONY
from pannier.chat.parsing.infer import go_syntax, jinja_syntax
from pannier.chat.parsing.named import PARSERS
from pannier.chat.parsing.syntax import Syntax
from pannier.chat.renderers import JINJA_ONLY, RENDERERS, Render
from pannier.chat.reply import Reply, plan_reply
from pannier.chat.source import TemplateSource
from pannier.chat.templates import probes
from pannier.chat.templates.equivalent import equivalent_go_template
from pannier.chat.templates.go import GoTemplate
from pannier.chat.templates.jinja import JinjaTemplate, tool_json
from pannier.core.conversation import Message, Think, Tool, ToolCall, ToolChoice
from pannier.core.errors import BadRequestError
from pannier.core.requests import Format

_BARE_PROMPT = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")
_HARMONY_ARCHITECTURES = ("gptoss", "gpt-oss")
_CACHED_FORMATS = 64


@dataclass(frozen=True)
class ChatFormat:
    _render: Render
    syntax: Syntax
    _insert: GoTemplate | None = None

    @property
    def capabilities(self) -> frozenset[str]:
        parts = {
            "tools": self.syntax.calls,
            "thinking": self.syntax.thinking,
            "insert": self._insert,
        }
        return frozenset(name for name, part in parts.items() if part)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), think: Think = None
    ) -> str:
        """The prompt, with `[img-N]` where the Nth image of these messages goes."""
        return self._render(tag_images(messages), tools, think)

    def render_insert(self, prompt: str, suffix: str) -> str:
        if self._insert is None:
            raise BadRequestError("the model does not support insert; remove the suffix")
        return self._insert.render_insert(prompt, suffix)

    def reply(
        self,
        prompt: str,
        *,
        tools: Sequence[Tool] = (),
        think: Think = None,
        format: Format = None,
        tool_choice: ToolChoice | None = None,
    ) -> Reply:
        return plan_reply(self.syntax, prompt, tools, think, format, tool_choice)


def chat_format(source: TemplateSource) -> ChatFormat:
    """Raises BadRequestError for an unknown renderer or a template that cannot be used."""
    found = _cached_format(source)
    if isinstance(found, str):
        raise BadRequestError(found)
    return found


def capabilities(source: TemplateSource) -> frozenset[str]:
    """Which of "tools", "thinking" and "insert" the model has. None, if it cannot be prompted."""
    found = _cached_format(source)
    return frozenset() if isinstance(found, str) else found.capabilities


@functools.lru_cache(maxsize=_CACHED_FORMATS)
def _cached_format(source: TemplateSource) -> ChatFormat | str:
    # Failures are kept too, since a runaway template takes its whole budget to fail.
    try:
        return _choose(source)
    except BadRequestError as error:
        return str(error)


def _choose(source: TemplateSource) -> ChatFormat:
    is_harmony = source.parser == "harmony" or source.architecture in _HARMONY_ARCHITECTURES
    named = HARMONY if is_harmony else PARSERS.get(source.parser)
    if source.renderer:
        return _for_renderer(source, source.renderer, named)
    is_bare = _BARE_PROMPT.fullmatch(source.go)
    # A Go template that we derived is there for Ollama. The original also knows tools and thinking.
    if source.jinja and (
        is_bare or source.go == equivalent_go_template(source.jinja, source.bos, source.eos)
    ):
        return _for_jinja(source, named)
    if is_harmony and is_bare:
        return _for_renderer(source, "harmony", named)
    template = GoTemplate(source.go or "{{ .Prompt }}")
    insert = template if "Suffix" in template.names else None
    return ChatFormat(template.render, _completed(named, go_syntax(template, source.eos)), insert)


def _for_renderer(source: TemplateSource, name: str, named: Syntax | None) -> ChatFormat:
    if source.jinja and (name in RENDERERS or name in JINJA_ONLY):
        return _for_jinja(source, named)
    if name not in RENDERERS:
        raise BadRequestError(
            f"the model needs the renderer {name!r}, which Pannier does not have; "
            "use a standard GGUF of this model, which carries its own chat template"
        )
    render, parser = RENDERERS[name]
    return ChatFormat(render, named or PARSERS[parser])


def _for_jinja(source: TemplateSource, named: Syntax | None) -> ChatFormat:
    template = JinjaTemplate(source.jinja, source.bos, source.eos)
    syntax = _completed(named, jinja_syntax(template))
    prompt = probes.attempt(lambda: template.render([probes.USER], probes.TOOLS, None))
    if syntax.calls and probes.TOOL.name not in prompt:
        return ChatFormat(functools.partial(_listing_tools, template.render, syntax.calls), syntax)
    return ChatFormat(template.render, syntax)


def _completed(named: Syntax | None, inferred: Syntax) -> Syntax:
    """A named parser wins. One name serves both Ministrals, so the template tells which thinks."""
    if named is PARSERS["ministral"]:
        return replace(named, thinking=inferred.thinking)
    return named or inferred


def _listing_tools(
    render: Render,
    calls: CallSyntax,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    think: Think,
) -> str:
    """For a template that renders calls but leaves it to the system prompt to list the tools."""
    if not tools:
        return render(messages, tools, think)
    listed = (json.dumps(tool_json(tool)["function"], ensure_ascii=False) for tool in tools)
    example = calls.write(ToolCall("tool_name", {"argument": "value"}))
    lines = ["## Tools", "You can call these tools:", *listed, "Write a call like this:", example]
    at = int(bool(messages) and messages[0].role == "system")
    return render([*messages[:at], Message("system", "\n".join(lines)), *messages[at:]], (), think)
