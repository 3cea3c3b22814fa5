"""Properties that hold for every call syntax. The checks try them on real models' templates."""

import json
import random

import jsonschema
from hypothesis import strategies as st

from pannier.core.conversation import ToolCall, ToolChoice
from tests.chat.helpers import CLOCK, TOOLS, WEATHER, Constrained, parse

_WORDS = st.lists(
    st.sampled_from([*'ab é😀\n"\\{}[]<>:,', "12", "true", "null", "get", "</"]), max_size=8
).map("".join)
_ARGUMENTS = st.fixed_dictionaries(
    {"city": _WORDS},
    optional={
        "unit": st.sampled_from(["°C", "°F"]),
        "days": st.integers(1, 9),
        "zip": st.just("01234"),
        "hourly": st.booleans(),
        "tags": st.lists(_WORDS, max_size=2),
        "extra": st.dictionaries(
            st.sampled_from(["name", "x"]), st.none() | st.just(-1.5) | st.lists(_WORDS, max_size=1)
        ),
    },
)
CALLS = _ARGUMENTS.map(lambda arguments: ToolCall(WEATHER.name, arguments, "abcdefghi")) | st.just(
    ToolCall(CLOCK.name, {}, "jklmnopqr")
)
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def cuts(text):
    return st.just(range(len(text))) | st.lists(st.integers(0, len(text)), max_size=6)


def _samples(chat, prompt, special, **request):
    """The parsed replies of a senseless model under the request's grammar."""
    reply = chat.reply(prompt, tools=TOOLS, **request)
    constrained = Constrained(reply.constraint, special)
    thought = reply.constraint.after and "hm" + reply.constraint.after
    hints = [tag for text in reply.constraint.literals for tag in text.split() if "<" in tag]
    chance = random.Random(0)
    texts = [text for _ in range(12) if (text := constrained.sample(chance, hints))]
    assert len(texts) >= 4
    for text in texts:
        content, thinking, calls = parse(
            chat.reply(prompt, tools=TOOLS, **request).parser, thought + text
        )
        assert thinking == (thought and "hm"), text
        yield content, calls


def assert_forced_calls_are_valid(format, prompt, think, special):
    parameters = {tool.name: tool.parameters for tool in TOOLS}
    for choice in (ToolChoice(), ToolChoice(WEATHER.name)):
        for content, calls in _samples(format, prompt, special, think=think, tool_choice=choice):
            assert (content, len(calls)) == ("", 1)
            ((name, arguments),) = calls
            assert choice.name in (None, name)
            jsonschema.validate(arguments, parameters[name])


def assert_tools_and_format_give_either(format, prompt, think):
    replies = list(_samples(format, prompt, True, think=think, format=_SCHEMA))
    for content, calls in replies:
        assert bool(content) != bool(calls)
        if content:
            jsonschema.validate(json.loads(content), _SCHEMA)
