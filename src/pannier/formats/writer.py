"""Laying out and writing GGUF files."""

import contextlib
import os
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pannier.formats.ggml import aligned, tensor_bytes
from pannier.formats.gguf import DEFAULT_ALIGNMENT, MAGIC
from pannier.formats.values import Value, as_field, encode_field, encode_string


@dataclass(frozen=True)
class Entry:
    """A row of the tensor table."""

    name: str
    # In ggml's order: the contiguous dimension first.
    shape: tuple[int, ...]
    type: int

    @property
    def size(self) -> int:
        return tensor_bytes(self.shape, self.type)

    @property
    def padded_size(self) -> int:
        return aligned(self.size, DEFAULT_ALIGNMENT)


def encode_header(keys: Mapping[str, Value], entries: Sequence[Entry]) -> bytes:
    """All that precedes the tensors, which must follow in order, each at its padded size."""
    kept = {key: value for key, value in keys.items() if key != "general.alignment"}
    parts = [MAGIC, struct.pack("<IQQ", 3, len(entries), len(kept))]
    for key, value in kept.items():
        parts += [encode_string(key), encode_field(as_field(value))]
    offset = 0
    for entry in entries:
        rank = len(entry.shape)
        parts.append(encode_string(entry.name))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *entry.shape, entry.type, offset))
        offset += entry.padded_size
    header = b"".join(parts)
    return header.ljust(aligned(len(header), DEFAULT_ALIGNMENT), b"\0")


@contextlib.contextmanager
def replacing(destination: Path) -> Iterator[BinaryIO]:
    """A file that appears at `destination` whole or not at all."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
