"""The syntaxes that a model's config can name as its `parser`."""

from pannier.chat.parsing.calls import CallSyntax
from pannier.chat.parsing.gemma_calls import GemmaCall
from pannier.chat.parsing.harmony import HARMONY
from pannier.chat.parsing.json_calls import NamedCall, ObjectCall
from pannier.chat.parsing.syntax import Syntax, Thinking
from pannier.chat.parsing.tagged_calls import TaggedCall

BARE_JSON = CallSyntax("", ObjectCall(), "")
HERMES = CallSyntax("<tool_call>\n", ObjectCall(), "\n</tool_call>")
QWEN_XML = CallSyntax(
    "<tool_call>\n<function=",
    TaggedCall(">\n", "<parameter=", ">\n", "\n</parameter>\n", "</function>"),
    "\n</tool_call>",
)
GEMMA = CallSyntax("<|tool_call>call:", GemmaCall(), "<tool_call|>")
_DEEPSEEK = CallSyntax(
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    NamedCall("<｜tool▁sep｜>"),
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
)
_QWEN_THINKING = Thinking("<think>\n", onward="\n\n")

PARSERS = {
    "harmony": HARMONY,
    "passthrough": Syntax(),
    "qwen3": Syntax(calls=HERMES),
    "qwen3-thinking": Syntax(_QWEN_THINKING, HERMES),
    "qwen3-coder": Syntax(calls=QWEN_XML),
    "qwen3-vl-instruct": Syntax(calls=HERMES),
    "qwen3-vl-thinking": Syntax(_QWEN_THINKING, HERMES),
    "qwen3.5": Syntax(_QWEN_THINKING, QWEN_XML),
    "gemma4": Syntax(Thinking("<|channel>thought\n", "<channel|>"), GEMMA),
    "gemma4-no-thinking": Syntax(calls=GEMMA),
    "deepseek3": Syntax(Thinking(), _DEEPSEEK),
    "ministral": Syntax(calls=CallSyntax("[TOOL_CALLS]", NamedCall("[ARGS]"), "")),
}
