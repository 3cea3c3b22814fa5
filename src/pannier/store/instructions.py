"""The syntax of a Modelfile: text to instructions, and a value back to text."""

import codecs
import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from pannier.core.errors import BadRequestError

KEYWORDS = (
    *("FROM", "ADAPTER", "TEMPLATE", "SYSTEM", "LICENSE", "PARAMETER", "MESSAGE"),
    *("RENDERER", "PARSER", "REQUIRES", "DRAFT"),
)
# These take a word before their value.
_KEYED = {"PARAMETER": "a name", "MESSAGE": "a role"}
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class Instruction(NamedTuple):
    line: int
    keyword: str
    key: str
    value: str

    def error(self, message: object) -> BadRequestError:
        return line_error(self.line, message)


def line_error(line: int, message: object) -> BadRequestError:
    return BadRequestError(f"line {line}: {message}")


def decode_text(data: bytes) -> str:
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        # A Modelfile starts with an ASCII character, so this is UTF-16 without its mark.
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise line_error(line, f"this is not {encoding.upper()}; save the file as UTF-8") from None


def parse_instructions(text: str) -> Iterator[Instruction]:
    lines = enumerate(re.split(r"\r*\n|\r", text), 1)
    for number, line in lines:
        word, rest = _first_word(line)
        if not word or word.startswith("#"):
            continue
        keyword, key = word.upper(), ""
        if keyword not in KEYWORDS:
            raise line_error(number, _unknown(word))
        if keyword in _KEYED:
            key, rest = _first_word(rest)
        if not rest:
            needs = f"{_KEYED[keyword]} and a value" if keyword in _KEYED else "a value"
            raise line_error(number, f"{keyword} needs {needs} on the same line")
        yield Instruction(number, keyword, key.lower(), _value(number, rest, lines))


def quote(value: str) -> str:
    """The plainest spelling of a value. There are no escapes, so some do not read back."""
    if value and value == value.strip() and "\n" not in value and not value.startswith('"'):
        return value
    return f'"""{value}"""' if '"' in value or "\n" in value else f'"{value}"'


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *text.split(maxsplit=1), "", ""
    return word, rest


def _value(number: int, first: str, lines: Iterator[tuple[int, str]]) -> str:
    """As in Ollama, a quoted value ends at the first line that ends with its quote."""
    if not first.startswith('"'):
        return first.rstrip()
    mark = '"""' if first.startswith('"""') else '"'
    taken = [first.removeprefix(mark)]
    while not taken[-1].rstrip().endswith(mark):
        following = next(lines, None)
        if following is None:
            raise line_error(number, f"the {mark} opened here is not closed at the end of any line")
        taken.append(following[1])
    return "\n".join(taken).rstrip().removesuffix(mark)


def _unknown(word: str) -> str:
    close = difflib.get_close_matches(word[:40].upper(), KEYWORDS, n=1)
    hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(KEYWORDS)}"
    return f"unknown instruction {word[:40]!r}; {hint}"
