"""Reading a GGUF header: quickly, in bounded memory, and trusting none of its numbers."""

import math
import os
import struct
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pannier.core.errors import BadRequestError
from pannier.core.sizes import MIB
from pannier.formats.ggml import FILE_TYPES, TENSOR_TYPES, aligned, tensor_bytes
from pannier.formats.values import LENGTH, STRUCT_CODES, Array, Field, Kind, Scalar, width

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32

# Limits, each several times what the largest published models need. docs/importing.md states them.
MAX_HEADER_BYTES = 256 * MIB
MAX_KEYS = 16_384
MAX_TENSORS = 65_536
MAX_ARRAY_ITEMS = 8_388_608
MAX_STRING_BYTES = 64 * MIB
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 8
MAX_ALIGNMENT = MIB
MAX_FILE_BYTES = 1 << 44

# Longer arrays stay encoded unless asked for. Arrays with one item per layer are shorter than this.
SHORT_ARRAY_ITEMS = 256
_READ_BYTES = MIB


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    # In ggml's order: the contiguous dimension first.
    shape: tuple[int, ...]
    type: int
    # From the start of the file.
    offset: int
    size: int

    @property
    def type_name(self) -> str:
        return TENSOR_TYPES[self.type].name


@dataclass(frozen=True)
class Header:
    # Plain values. Arrays are lists, except that long ones may be left as a `values.Array`.
    metadata: dict[str, Any] = field(repr=False)
    # The same keys with their exact types, for writing them out again.
    fields: dict[str, Field] = field(repr=False)
    tensors: tuple[TensorInfo, ...] = field(repr=False)
    data_offset: int
    # The least the file must hold.
    size: int

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def get(self, key: str, default: Any = None) -> Any:
        """A key of this architecture, named without its prefix."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def file_type(self) -> str:
        """The declared quantization, or else the tensor type that holds the most bytes."""
        declared = self.metadata.get("general.file_type")
        if isinstance(declared, int) and declared in FILE_TYPES:
            return FILE_TYPES[declared]
        sizes = Counter[str]()
        for tensor in self.tensors:
            sizes[tensor.type_name] += tensor.size
        return sizes.most_common(1)[0][0] if sizes else "unknown"

    @property
    def kind(self) -> Literal["model", "projector", "adapter"]:
        declared = self.metadata.get("general.type")
        if declared == "adapter":
            return "adapter"
        if declared in ("projector", "mmproj") or self.architecture == "clip":
            return "projector"
        return "model"

    @property
    def vocabulary_size(self) -> int:
        return len(self._tokens)

    def token_text(self, token: int | None) -> str:
        """A token as the vocabulary spells it; empty if there is no such token."""
        known = isinstance(token, int) and 0 <= token < self.vocabulary_size
        return str(self._tokens[token]) if known and token is not None else ""

    @property
    def _tokens(self) -> Array:
        tokens = self.fields.get("tokenizer.ggml.tokens")
        return tokens if isinstance(tokens, Array) else Array.of(Kind.STRING, ())


def read_header(source: Path | BinaryIO, *, arrays: bool = False) -> Header:
    """Reads a stream forward from where it stands; given a path, also checks the file's length."""
    if not isinstance(source, Path):
        return _parse(_Cursor(source), arrays)
    try:
        with source.open("rb") as file:
            header = _parse(_Cursor(file), arrays)
            size = os.fstat(file.fileno()).st_size
    except OSError as error:
        raise BadRequestError(f"cannot read {source}: {error.strerror}") from error
    if size < header.size:
        raise _truncated(f"it has {size} of {header.size} bytes")
    return header


def _truncated(detail: str) -> BadRequestError:
    return BadRequestError(f"the GGUF file is truncated ({detail}); download or copy it again")


def _invalid(detail: str) -> BadRequestError:
    return BadRequestError(f"invalid GGUF file: {detail}; download or convert it again")


class _Cursor:
    """Walks a stream that is read in large pieces, because it may be a remote file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._buffer = bytearray()
        self.position = 0

    def has(self, end: int) -> bool:
        if end > MAX_HEADER_BYTES:
            raise _invalid(f"its header is over the limit of {MAX_HEADER_BYTES // MIB} MiB")
        while len(self._buffer) < end:
            piece = self._stream.read(_READ_BYTES)
            if not piece:
                return False
            self._buffer += piece
        return True

    def _require(self, end: int) -> None:
        if not self.has(end):
            raise _truncated("it ends inside its header")

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        self._require(self.position)
        return bytes(memoryview(self._buffer)[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise _invalid(f"it declares {count} {what}, over the limit of {limit}")
        return count

    def string(self, limit: int) -> str:
        return self.take(self.count("bytes in a string", limit)).decode(errors="replace")

    def strings(self, count: int) -> bytes:
        """The bytes of `count` strings. Nearly all of a header's reading time is this loop."""
        buffer, length_at, end = self._buffer, LENGTH.unpack_from, self.position
        for _ in range(count):
            try:
                end += 8 + length_at(buffer, end)[0]
            except (struct.error, OverflowError):
                self._require(end + 8)
                end += 8 + length_at(buffer, end)[0]
        return self.take(end - self.position)


def _parse(cursor: _Cursor, arrays: bool) -> Header:
    if not cursor.has(len(MAGIC)) or cursor.take(len(MAGIC)) != MAGIC:
        raise BadRequestError("not a GGUF file: give a .gguf file or a safetensors checkpoint")
    version = cursor.number("I")
    if version not in (2, 3):
        raise _invalid(f"its version is {version}, and only little-endian 2 and 3 are supported")
    tensor_count = cursor.count("tensors", MAX_TENSORS)
    fields = _read_fields(cursor, cursor.count("keys", MAX_KEYS))
    metadata = {key: _plain(item, arrays) for key, item in fields.items()}
    entries = [_read_tensor(cursor) for _ in range(tensor_count)]
    if len({entry.name for entry in entries}) < len(entries):
        raise _invalid("two tensors have the same name")
    start = aligned(cursor.position, _alignment(metadata))
    tensors = tuple(TensorInfo(t.name, t.shape, t.type, start + t.offset, t.size) for t in entries)
    size = max((tensor.offset + tensor.size for tensor in tensors), default=cursor.position)
    return Header(metadata, fields, tensors, start, size)


def _read_fields(cursor: _Cursor, count: int) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for _ in range(count):
        key = cursor.string(MAX_NAME_BYTES)
        if key in fields:
            raise _invalid(f"the key {key!r} appears twice")
        fields[key] = _read_field(cursor)
    return fields


def _read_kind(cursor: _Cursor) -> Kind:
    number = cursor.number("I")
    if number > max(Kind):
        raise _invalid(f"a value has the unknown type {number}")
    return Kind(number)


def _read_field(cursor: _Cursor) -> Field:
    kind = _read_kind(cursor)
    if kind is Kind.STRING:
        return Scalar(kind, cursor.string(MAX_STRING_BYTES))
    if kind is not Kind.ARRAY:
        return Scalar(kind, cursor.number(STRUCT_CODES[kind]))
    kind = _read_kind(cursor)
    if kind is Kind.ARRAY:
        raise _invalid("it has an array of arrays")
    count = cursor.count("items in an array", MAX_ARRAY_ITEMS)
    data = cursor.strings(count) if kind is Kind.STRING else cursor.take(count * width(kind))
    return Array(kind, count, data)


def _plain(item: Field, arrays: bool) -> Any:
    if isinstance(item, Scalar):
        return item.value
    return list(item) if arrays or item.count <= SHORT_ARRAY_ITEMS else item


def _read_tensor(cursor: _Cursor) -> TensorInfo:
    """One entry of the tensor table, its offset still relative to the start of the data."""
    name = cursor.string(MAX_NAME_BYTES)
    rank = cursor.count("dimensions in a tensor", MAX_DIMENSIONS, "I")
    *dimensions, tensor_type, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    shape = tuple(dimensions) or (1,)
    if tensor_type not in TENSOR_TYPES:
        raise _invalid(f"tensor {name!r} has type {tensor_type}, which llama.cpp does not support")
    if shape[0] % TENSOR_TYPES[tensor_type].block_elements:
        raise _invalid(f"the rows of tensor {name!r} are not a whole number of blocks")
    size = tensor_bytes(shape, tensor_type)
    if offset + size > MAX_FILE_BYTES:
        raise _invalid(f"tensor {name!r} ends beyond the limit of {MAX_FILE_BYTES >> 40} TiB")
    return TensorInfo(name, shape, tensor_type, offset, size)


def _alignment(metadata: dict[str, Any]) -> int:
    value = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(value, int) or not 0 < value <= MAX_ALIGNMENT or value.bit_count() != 1:
        raise _invalid(f"its alignment is not a power of two up to {MAX_ALIGNMENT}")
    return value
