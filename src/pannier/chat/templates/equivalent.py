"""A Go template that renders plain conversations as a given Jinja template does.

Ollama 0.24 ignores Jinja, so an imported model needs one to work there. The markup is read off a
rendered probe and fitted into each common shape in turn, until one agrees on every probe.
"""

import datetime
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pannier.chat.templates import probes
from pannier.chat.templates.go import GoTemplate
from pannier.chat.templates.jinja import JinjaTemplate
from pannier.chat.templates.probes import ASSISTANT, OTHER_SYSTEM, OTHER_USER, SYSTEM, USER
from pannier.core.conversation import Message
from pannier.core.errors import BadRequestError

_LATE_SYSTEM = [SYSTEM, USER, ASSISTANT, OTHER_SYSTEM, OTHER_USER]
_LONGER = [USER, ASSISTANT, OTHER_USER, Message("assistant", 'é "<b>"\n\n& {{'), USER]
_CONVERSATIONS = ([USER], [SYSTEM, USER], _LONGER, [SYSTEM, *_LONGER], _LATE_SYSTEM)
_WITHOUT_CLOCK = "{% set strftime_now = no_clock +%}"


class _Markup(NamedTuple):
    """The text that leads from each role's content to the next one's."""

    start_to_user: str
    user_to_assistant: str
    assistant_to_user: str
    user_to_reply: str


@functools.lru_cache(maxsize=32)
def equivalent_go_template(jinja: str, bos: str, eos: str) -> str | None:
    """None if no shape fits. Pannier itself keeps to the Jinja template, for tools and thinking."""
    found = _fitted(jinja, eos)
    if found is None and "strftime_now" in jinja:
        # Llama 3.2 has a fixed date of its own for runtimes that lack the function.
        return _fitted(_WITHOUT_CLOCK + jinja, eos)
    return found


def _fitted(jinja: str, eos: str) -> str | None:
    try:
        # Ollama's tokenizer adds the BOS token, so its templates leave it out.
        original = JinjaTemplate(jinja, "", eos)
        expected = [original.render(messages, (), None) for messages in _CONVERSATIONS]
        for shape in _shapes(original):
            candidate = _with_live_date(shape, jinja)
            if candidate and _renders(GoTemplate(candidate), expected):
                return candidate
    except BadRequestError:
        pass
    return None


def _renders(template: GoTemplate, expected: Sequence[str]) -> bool:
    return [template.render(messages, (), None) for messages in _CONVERSATIONS] == expected


def _with_live_date(template: str, jinja: str) -> str | None:
    """Today's date must not be frozen in, and Go templates can print it in only one form."""
    if "strftime_now" not in jinja or jinja.startswith(_WITHOUT_CLOCK):
        return template
    today = datetime.date.today()
    template = template.replace(today.isoformat(), "{{ currentDate }}")
    return None if str(today.year) in template else template


def _gaps(template: JinjaTemplate, *messages: Message, order: Sequence[Message] = ()) -> list[str]:
    """The markup before, between and after the contents, escaped for a Go template."""
    prompt = probes.attempt(lambda: template.render(messages, (), None))
    pattern = "(.*)".join(["", *(message.content for message in order or messages), ""])
    found = re.fullmatch(pattern, prompt, re.DOTALL)
    return [gap.replace("{{", '{{ "{{" }}') for gap in found.groups()] if found else []


def _shapes(template: JinjaTemplate) -> Iterator[str]:
    if not (gaps := _gaps(template, USER, ASSISTANT, OTHER_USER)):
        return
    markup = _Markup(*gaps)
    if gaps := _gaps(template, *_LATE_SYSTEM):
        yield _system_as_turn(markup, gaps[0], gaps[3], gaps[4])
    if gaps := _gaps(template, SYSTEM, USER):
        yield _system_at_start(markup, gaps[0], gaps[1])
    late = (USER, ASSISTANT, SYSTEM, OTHER_USER)
    if gaps := _gaps(template, SYSTEM, USER, ASSISTANT, OTHER_USER, order=late):
        yield _system_in_last_question(markup, gaps[3])


def _system_as_turn(markup: _Markup, to_first: str, to_later: str, to_user: str) -> str:
    """ChatML, Llama 3, Phi, Gemma: a system message stands where it was written."""
    return (
        '{{ $previous := "" }}{{ range .Messages }}'
        + _when('eq .Role "system"', _when('eq $previous ""', to_first, to_later))
        + _when('eq .Role "assistant"', markup.user_to_assistant)
        + _when(
            'eq .Role "user" "tool"',
            _when(
                'eq $previous ""',
                markup.start_to_user,
                _when('eq $previous "system"', to_user, markup.assistant_to_user),
            ),
        )
        + "{{ .Content }}{{ $previous = .Role }}{{ end }}"
        + _when('ne $previous "assistant"', markup.user_to_reply)
    )


def _system_at_start(markup: _Markup, before: str, after: str) -> str:
    """All system messages are gathered before the first question."""
    return _when(".System", before + "{{ .System }}" + after, markup.start_to_user) + _turns(markup)


def _system_in_last_question(markup: _Markup, after: str) -> str:
    """Mistral's older models."""
    is_last = "and $.System (eq (len (slice $.Messages $index)) 1)"
    return markup.start_to_user + _turns(markup, _when(is_last, "{{ $.System }}" + after))


def _turns(markup: _Markup, before_question: str = "") -> str:
    question = _when("$previous", markup.assistant_to_user) + before_question
    turn = _when('eq .Role "assistant"', markup.user_to_assistant, question)
    return (
        '{{ $previous := "" }}{{ range $index, $_ := .Messages }}'
        + _when('ne .Role "system"', turn + "{{ .Content }}{{ $previous = .Role }}")
        + "{{ end }}"
        + _when('ne $previous "assistant"', markup.user_to_reply)
    )


def _when(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    return (
        "{{ if " + condition + " }}" + then + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"
    )
