"""Tensors derived from others. Nothing is read, nor NumPy imported, until their bytes are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pannier.formats.ggml import F32, tensor_bytes
from pannier.formats.rewrite import Read, Tensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def _floats(tensor: Tensor, read: Read) -> "NDArray[np.float32]":
    import gguf
    import numpy as np

    data = np.frombuffer(tensor.load(read), np.uint8)
    return gguf.dequantize(data, gguf.GGMLQuantizationType(tensor.type)).astype("<f4")


def as_f32(tensor: Tensor) -> Tensor:
    if tensor.type == F32:
        return tensor
    return replace(tensor, type=F32, source=lambda read: _floats(tensor, read).tobytes())


def row(name: str, table: Tensor, index: int) -> Tensor:
    """One row of a table that is still in its place in the file, without reading the others."""
    width, rows = table.shape
    if not isinstance(table.source, int) or not 0 <= index < rows:
        raise IndexError(f"{table.name} has no row {index}")
    offset = table.source + index * tensor_bytes((width,), table.type)
    return Tensor(name, (width,), table.type, offset)


def stacked(name: str, parts: Sequence[Tensor]) -> Tensor:
    """The parts' rows one after another. Quantizing can leave them with different types."""
    if len({part.type for part in parts}) > 1:
        parts = [as_f32(part) for part in parts]
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return Tensor(name, shape, parts[0].type, lambda read: b"".join(p.load(read) for p in parts))


def halves_interleaved(matrix: Tensor, heads: int) -> Tensor:
    """Within each head, rows 0, half, 1, half + 1 and so on. Moving whole rows keeps any type."""
    width, rows = matrix.shape
    size, half = tensor_bytes((width,), matrix.type), rows // heads // 2

    def reorder(read: Read) -> bytes:
        data = matrix.load(read)
        order = (
            head + side + index
            for head in range(0, rows, 2 * half)
            for index in range(half)
            for side in (0, half)
        )
        return b"".join(data[at * size : (at + 1) * size] for at in order)

    return replace(matrix, source=reorder)


def frame(name: str, kernel: Tensor, index: int) -> Tensor:
    """One time slice of a two-frame RGB convolution stored as (x, y, frame, outputs * 3)."""
    x, y, frames, planes = kernel.shape

    def select(read: Read) -> bytes:
        return _floats(kernel, read).reshape(planes, frames, y, x)[:, index].tobytes()

    return Tensor(name, (x, y, 3, planes // 3), F32, select)
