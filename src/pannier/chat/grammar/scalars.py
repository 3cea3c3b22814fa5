"""Bounds, patterns and formats, restated within what llguidance handles exactly.

A restatement may allow fewer values than the schema does, and never allows more.
"""

import math
import re
from typing import Any

from pannier.chat.grammar.shapes import field, refusal

_COUNTS = ("Length", "Items", "Properties")
# No context holds a reply this long, and llguidance counts in 32 bits.
_ENDLESS = 2**31 - 1
# llguidance reads numbers as doubles and builds its ranges from 64-bit integers.
_EXACT = 2**53 - 1
_LARGEST = 9e18

_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
_FORMAT_ALIASES = {"url": "uri", "uri-reference": "uri", "idn-email": "email"}
# llguidance's dates have a 29 February in every year.
_REAL_DATE = (
    r"^(?:\d{4}-(?:0[13-9]|1|02-(?:[01]|2[0-8]))"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)"
)
# Look-ahead cannot be enforced, but zod's emails and pydantic's decimals have it built in.
_WITHOUT_LOOKAHEAD = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+\-]@"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(\.\d+)?$",
}
_PATTERN_PIECE = re.compile(r"\\[pPux]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\d+(?:,\d*)?\}|.", re.S)
_CLASS_PIECE = re.compile(r"\\[dws]-|\\.|[\[&~]", re.S)
# Plain text in JavaScript, whose dialect JSON Schema uses, but syntax in Rust.
_RUST_SPELLING = {r"\<": "<", r"\>": ">", "{": r"\{", "}": r"\}", "[^]": r"[\s\S]", r"\0": r"\x00"}


def counts(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for keyword in (side + what for what in _COUNTS for side in ("min", "max")):
        if (count := _number(schema, keyword)) is None:
            continue
        if count < 0 or count != int(count):
            raise refusal(keyword, "must be a whole number, zero or more")
        if count < _ENDLESS:
            kept[keyword] = int(count)
        elif keyword.startswith("min"):
            raise refusal(keyword, "asks for more than any reply can hold")
    return kept


def ranges(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for closed, open_, inward in (
        ("minimum", "exclusiveMinimum", math.inf),
        ("maximum", "exclusiveMaximum", -math.inf),
    ):
        if isinstance(flag := schema.get(open_), bool):  # Draft 4
            schema = {**schema, open_: schema.get(closed) if flag else None}
        for keyword in (closed, open_):
            if (bound := _number(schema, keyword)) is not None:
                kept[keyword] = _representable(keyword, bound, inward)
    if (step := _number(schema, "multipleOf")) is not None:
        if not 0 < step < 2**32:
            raise refusal("multipleOf", "must be above zero and below 2^32")
        kept["multipleOf"] = step
    return kept


def _representable(keyword: str, bound: float, inward: float) -> float:
    if abs(bound) <= _EXACT:
        return bound
    if abs(bound) < _LARGEST:
        return math.nextafter(bound, inward)
    if (bound > 0) == (inward > 0):
        raise refusal(keyword, f"allows only numbers beyond ±{_LARGEST:g}")
    return math.copysign(_LARGEST, -inward)


def _number(schema: dict[str, Any], keyword: str) -> float | None:
    value = schema.get(keyword)
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
        raise refusal(keyword, "must be a number")
    return value


def constants(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {"const": schema["const"]} if "const" in schema else {}
    if schema.get("enum") is not None:
        kept["enum"] = field(schema, "enum", list)
        if not kept["enum"]:
            raise refusal("enum", "is empty")
    for keyword, value in kept.items():
        if _has_inexact_number(value):
            raise refusal(keyword, "holds a number beyond ±2^53")
    return kept


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT + 1


def text(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    name = str(schema.get("format"))
    # Any other format is only an annotation, as the specification has it.
    if (name := _FORMAT_ALIASES.get(name, name)) in _FORMATS:
        kept["format"] = name
    if pattern := field(schema, "pattern", str):
        kept["pattern"] = rust_pattern(pattern)
    elif name in ("date", "date-time"):
        kept["pattern"] = _REAL_DATE
    return kept


def rust_pattern(pattern: str) -> str:
    for known, plain in _WITHOUT_LOOKAHEAD.items():
        if pattern.startswith(known):
            pattern = plain + pattern.removeprefix(known)
    return _PATTERN_PIECE.sub(lambda piece: _rust_piece(piece[0]), pattern)


def _rust_piece(piece: str) -> str:
    if piece in _RUST_SPELLING:
        return _RUST_SPELLING[piece]
    if piece.startswith("[") and len(piece) > 1:
        return "[" + _CLASS_PIECE.sub(lambda inner: _rust_class_piece(inner[0]), piece[1:])
    return piece


def _rust_class_piece(piece: str) -> str:
    if len(piece) == 3:  # A hyphen after a class escape is itself, not a range.
        return piece[:2] + r"\-"
    return _RUST_SPELLING.get(piece, piece) if piece.startswith("\\") else "\\" + piece
