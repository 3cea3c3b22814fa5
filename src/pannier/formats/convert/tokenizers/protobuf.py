"""As much of the protobuf wire format as it takes to read a SentencePiece model."""

from collections.abc import Iterator
from typing import Any

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int for a varint, else its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, encoding = divmod(tag, 8)
        if encoding == _VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if encoding == _DELIMITED else (_FIXED_WIDTHS[encoding], at)
        if at + size > len(message):
            raise ValueError("a field runs past the end of its message")
        yield number, message[at : at + size]
        at += size


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number does not end")
