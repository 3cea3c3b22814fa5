"""Small Jinja templates in the shapes that real models use."""

CHATML = (
    "{% for m in messages %}"
    "{% if loop.first and m.role != 'system' %}{{ '<|im_start|>system\nBe kind<|im_end|>\n' }}"
    "{% endif %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|head|>' + m.role + '<|/head|>\n\n' + m.content | trim + '<|eot|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\n\n' }}{% endif %}"
)
ALTERNATING = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}"
    "{% endfor %}"
)
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
PARTS = (
    "{% for m in messages %}{{ m.role | capitalize }}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def with_calls(calls, cue=""):
    """A template that lists tools, shows thoughts and writes `m.tool_calls` in the given way."""
    return (
        "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}<reason>{{ m.reasoning_content }}</reason>{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + cue + "{% endif %}"
    )


def _each(call):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"


_OBJECT = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
_EACH_ARGUMENT = (
    "{%% for k, v in f.arguments.items() %%}%s{{ k }}%s{{ v if v is string else v | tojson }}%s"
    "{%% endfor %%}"
)
# No model has these tags, so parsing them shows that the syntax was inferred.
CALL_STYLES = {
    "object": _each("<do>{{ '\n' }}" + _OBJECT + "{{ '\n' }}</do>"),
    "list": "[ACT][" + _each(_OBJECT + "{{ '' if loop.last else ', ' }}") + "]",
    "bare": _each(_OBJECT),
    "named": _each("[USE]{{ f.name }}[WITH]{{ f.arguments | tojson }}"),
    "section": "<all>" + _each("<one>{{ f.name }}<sep>{{ f.arguments | tojson }}</one>") + "</all>",
    "text arguments": _each("{{ '<run>' + f.name + ':' + f.arguments + '</run>' }}"),
    "name in id": _each("<go>{{ c.id }}<args>{{ f.arguments | tojson }}</go>"),
    "pairs": _each("<use>{{ f.name }}" + _EACH_ARGUMENT % ("<k>", "</k><v>", "</v>") + "</use>"),
    "attributes": _each(
        '<invoke name="{{ f.name }}">'
        + _EACH_ARGUMENT % ('<arg name="', "\">{{ '\n' }}", "{{ '\n' }}</arg>")
        + "</invoke>"
    ),
}
