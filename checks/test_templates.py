"""Real models' Jinja templates: prompts, and calls read back as each template writes them."""

import datetime
import functools
import json
from pathlib import Path

import jinja2.sandbox
import msgspec
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.chat import TemplateSource, capabilities, chat_format, equivalent_go_template
from pannier.chat.templates.jinja import JinjaTemplate, tool_json
from pannier.core.conversation import Message, ToolCall
from tests.chat import properties
from tests.chat.helpers import TOOLS, parse
from tests.support.checkpoints import CACHE
from tests.support.reference import SHARED

# For each: the token with which the model ends a turn of calls, and whether it thinks.
MODELS = {
    "GLM-4.7-Flash": ("<|observation|>", True),
    "Mistral-Small-3.2-24B-Instruct-2506": ("</s>", False),
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_end|>", False),
    "Qwen-Qwen3-0.6B": ("<|im_end|>", True),
    "Qwen3-Coder": ("<|im_end|>", False),
    "Qwen3.5-4B": ("<|im_end|>", True),
    "deepseek-ai-DeepSeek-V3.1": ("<｜end▁of▁sentence｜>", True),
    "google-gemma-4-31B-it": ("<|tool_response>", True),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|eot_id|>", False),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("</s>", True),
    "openai-gpt-oss-120b": ("<|call|>", True),
}
ONE_CALL_A_TURN = ("meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b")
QUESTION = Message("user", "Will it rain?")
every_model = pytest.mark.parametrize("name", MODELS)


@functools.cache
def source(name):
    jinja = (SHARED / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return TemplateSource(jinja=jinja, bos="<s>", eos="</s>")


@functools.cache
def template(name):
    return JinjaTemplate(source(name).jinja, "<s>", "</s>")


def test_every_template_is_covered():
    assert {path.stem for path in (SHARED / "templates").glob("*.jinja")} == set(MODELS)


@every_model
def test_capabilities(name):
    assert capabilities(source(name)) == ({"tools", "thinking"} if MODELS[name][1] else {"tools"})


@every_model
def test_the_budget_changes_no_prompt(name):
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    plain.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    expected = plain.from_string(source(name).jinja).render(
        messages=[{"role": "system", "content": "S"}, {"role": "user", "content": "é <U>"}],
        tools=[tool_json(tool) for tool in TOOLS],
        add_generation_prompt=True,
        bos_token="<s>",
        strftime_now=datetime.datetime.now().strftime,
    )
    messages = [Message("system", "S"), Message("user", "é <U>")]
    assert template(name).render(messages, TOOLS, None) == expected


@every_model
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(calls=st.lists(properties.CALLS, min_size=1, max_size=3), data=st.data())
def test_calls_are_read_back_however_they_are_cut(name, calls, data):
    ending, thinks = MODELS[name]
    calls = calls[:1] if name in ONE_CALL_A_TURN else calls
    # DeepSeek's template renders every earlier thought as empty.
    thought = "Let me look" if thinks and "deepseek" not in name else ""
    turn = Message("assistant", thinking=thought, tool_calls=tuple(calls))
    prompt = template(name).render([QUESTION], TOOLS, bool(thought))
    whole = template(name).transcript([QUESTION, turn], TOOLS, bool(thought))
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).partition(ending)[0]
    parser = chat_format(source(name)).reply(prompt, tools=TOOLS).parser
    content, thinking, found = parse(parser, text, data.draw(properties.cuts(text)))
    assert (content, thinking.strip()) == ("", thought)
    assert found == [(call.name, call.arguments) for call in calls]


@every_model
@pytest.mark.parametrize("special", [False, True], ids=["spelled", "special"])
def test_forced_calls_are_valid(name, special):
    format, think = chat_format(source(name)), MODELS[name][1] and special
    prompt = format.render([QUESTION], TOOLS, think)
    properties.assert_forced_calls_are_valid(format, prompt, think, special)


@every_model
def test_format_applies_after_thinking(name):
    format, thinks = chat_format(source(name)), MODELS[name][1]
    prompt = format.render([QUESTION], TOOLS, thinks)
    assert bool(format.reply(prompt, think=thinks, format="json").constraint.after) == thinks
    properties.assert_tools_and_format_give_either(format, prompt, thinks)


@every_model
def test_an_agents_history_renders_wherever_it_is_cut_to_fit(name):
    calls = (ToolCall("get_weather", {"city": "Oslo"}, "call_1"), ToolCall("get", {}))
    history = [
        QUESTION,
        Message("assistant", "Checking", "Hm", tool_calls=calls),
        Message("tool", "Drizzle", tool_call_id="call_1"),
        Message("tool", "Midnight"),
        Message("assistant", "It will"),
        Message("system", "Be kind"),
        Message("user", "Thanks", images=(b"1",)),
    ]
    for start in range(len(history) - 1):
        messages = [Message("system", "Be brief"), *history[start:]]
        prompt = chat_format(source(name)).render(messages, TOOLS)
        assert "Weather in a city" in prompt
        assert "[img-0]Thanks" in prompt
        for message in messages:
            assert message.tool_calls or message.content in prompt


@every_model
def test_a_long_history_is_within_the_budget(name):
    call = Message("assistant", tool_calls=(ToolCall("get_weather", {"city": "Oslo"}),))
    history = [QUESTION, call, Message("tool", "rain " * 400), Message("assistant", "Yes")] * 250
    prompt = chat_format(source(name)).render([*history, Message("user", "Thanks")], TOOLS * 30)
    assert prompt.count("Oslo") == 250


@every_model
def test_a_final_assistant_message_is_continued(name):
    prompt = chat_format(source(name)).render([QUESTION, Message("assistant", "I think")])
    assert prompt.endswith("I think")


@every_model
def test_an_equivalent_go_template_costs_no_capability(name):
    go = equivalent_go_template(source(name).jinja, "<s>", "</s>")
    assert go
    assert capabilities(msgspec.structs.replace(source(name), go=go)) == capabilities(source(name))


def test_smolvlm_gets_tags_in_place_of_its_placeholder():
    path = hf_hub_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", "chat_template.json", cache_dir=CACHE / "hub"
    )
    jinja = json.loads(Path(path).read_text(encoding="utf-8"))["chat_template"]
    messages = [Message("user", "What is it?", images=(b"1",))]
    assert chat_format(TemplateSource(jinja=jinja)).render(messages) == (
        "<|im_start|>User:[img-0]What is it?<end_of_utterance>\nAssistant:"
    )
