"""Prompts for library models that name a renderer and carry no Jinja template.

The fixed sentences in these prompts are the ones that each model was trained on.
"""

from collections.abc import Callable, Sequence
from functools import partial

from pannier.chat.renderers import gemma4, harmony, qwen
from pannier.core.conversation import Message, Think, Tool

Render = Callable[[Sequence[Message], Sequence[Tool], Think], str]

# Each with the parser that reads its replies when the config names none.
RENDERERS: dict[str, tuple[Render, str]] = {
    "harmony": (harmony.render, "harmony"),
    "qwen3-coder": (qwen.render_coder, "qwen3-coder"),
    "qwen3-vl-instruct": (partial(qwen.render_vl, thinks=False), "qwen3-vl-instruct"),
    "qwen3-vl-thinking": (partial(qwen.render_vl, thinks=True), "qwen3-vl-thinking"),
    "qwen3.5": (qwen.render_35, "qwen3.5"),
    "gemma4": (partial(gemma4.render, large=False), "gemma4"),
    "gemma4-small": (partial(gemma4.render, large=False), "gemma4"),
    "gemma4-large": (partial(gemma4.render, large=True), "gemma4"),
}

# Ollama's other renderers, which stand for the maker's own template.
JINJA_ONLY = frozenset(
    {
        "cogito",
        "cohere",
        "deepseek3.1",
        "functiongemma",
        "glimmer",
        "glm-4.7",
        "glm-ocr",
        "laguna",
        "lfm2",
        "lfm2-thinking",
        "nemotron-3-nano",
        "nemotron-3.5-nano",
        "olmo3",
        "olmo3-32b-think",
        "olmo3-think",
        "olmo3.1",
        "ornith",
        "poolside-v1",
        "qwen3.8",
    }
)
