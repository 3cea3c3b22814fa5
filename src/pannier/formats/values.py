"""GGUF metadata values: how they are encoded, and long arrays that are decoded only on demand."""

import enum
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


class Kind(enum.IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


STRUCT_CODES = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.FLOAT32: "f",
    Kind.BOOL: "?",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT64: "d",
}
LENGTH = struct.Struct("<Q")


def width(kind: Kind) -> int:
    return struct.calcsize("<" + STRUCT_CODES[kind])


@dataclass(frozen=True)
class Array:
    """An array as it lies in the file. A vocabulary costs a tenth of its decoded size this way."""

    kind: Kind
    count: int
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, kind: Kind, items: Sequence[Any]) -> "Array":
        if kind is Kind.STRING:
            return cls(kind, len(items), b"".join(map(encode_string, items)))
        return cls(kind, len(items), struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        if self.kind is Kind.STRING:
            return (self._text(*span) for span in self._spans())
        return iter(struct.unpack(f"<{self.count}{STRUCT_CODES[self.kind]}", self.data))

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self.count:
            raise IndexError(index)
        if self.kind is Kind.STRING:
            return self._text(*self._span(index))
        code = "<" + STRUCT_CODES[self.kind]
        return struct.unpack_from(code, self.data, index * width(self.kind))[0]

    def first(self, count: int) -> "Array":
        """The leading `count` items, byte for byte."""
        if count >= self.count:
            return self
        if self.kind is Kind.STRING:
            end = self._span(count)[0] - LENGTH.size
        else:
            end = count * width(self.kind)
        return Array(self.kind, count, self.data[:end])

    def _spans(self) -> Iterator[tuple[int, int]]:
        end = 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(self.data, end)[0]
            yield start, end

    def _span(self, index: int) -> tuple[int, int]:
        return next(itertools.islice(self._spans(), index, None))

    def _text(self, start: int, end: int) -> str:
        return self.data[start:end].decode(errors="replace")


@dataclass(frozen=True)
class Scalar:
    """A value with the exact type it has in the file, which llama.cpp insists on."""

    kind: Kind
    value: Any


Field = Scalar | Array
Value = Field | bool | int | float | str | list[Any]


def as_field(value: Value) -> Field:
    """Gives a plain value the type that llama.cpp's keys usually have."""
    if isinstance(value, Scalar | Array):
        return value
    if isinstance(value, list):
        return Array.of(_usual_kind(value[0], Kind.INT32) if value else Kind.INT32, value)
    return Scalar(_usual_kind(value, Kind.UINT32), value)


def _usual_kind(value: object, integer: Kind) -> Kind:
    return {bool: Kind.BOOL, int: integer, float: Kind.FLOAT32, str: Kind.STRING}[type(value)]


def encode_string(text: str) -> bytes:
    data = text.encode()
    return LENGTH.pack(len(data)) + data


def encode_field(item: Field) -> bytes:
    if isinstance(item, Array):
        return struct.pack("<IIQ", Kind.ARRAY, item.kind, item.count) + item.data
    if item.kind is Kind.STRING:
        return struct.pack("<I", item.kind) + encode_string(item.value)
    return struct.pack(f"<I{STRUCT_CODES[item.kind]}", item.kind, item.value)
