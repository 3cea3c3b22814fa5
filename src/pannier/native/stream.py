"""A C `FILE*` that serves a translated GGUF straight from its blob, with no copy on disk."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

from pannier.core.sizes import MIB
from pannier.formats.rewrite import Rewrite

_POINTER = ctypes.c_void_p
_READ = ctypes.CFUNCTYPE(ctypes.c_ssize_t, _POINTER, _POINTER, ctypes.c_size_t)
_SEEK = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)
_FULLY_BUFFERED = 0


class _Functions(ctypes.Structure):
    _fields_ = [("read", _READ), ("write", _POINTER), ("seek", _SEEK), ("close", _POINTER)]


def streams_are_supported() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "fopencookie")


class _Cursor:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._offset = 0

    def read(self, _: int, address: int, size: int) -> int:
        target = memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
        try:
            count = self._rewrite.readinto(self._offset, target)
        except Exception as error:  # An exception cannot cross back into C.
            print(f"reading the model failed: {error}", file=sys.stderr)
            return -1
        self._offset += count
        return count

    def seek(self, _: int, offset: "ctypes._Pointer[ctypes.c_int64]", whence: int) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._rewrite.size}
        self._offset = offset[0] = origins[whence] + offset[0]
        return 0


@contextlib.contextmanager
def open_stream(rewrite: Rewrite) -> Iterator[int]:
    libc = ctypes.CDLL(None)
    libc.fopencookie.restype = _POINTER
    libc.fopencookie.argtypes = [_POINTER, ctypes.c_char_p, _Functions]
    cursor, buffer = _Cursor(rewrite), ctypes.create_string_buffer(MIB)
    functions = _Functions(_READ(cursor.read), None, _SEEK(cursor.seek), None)
    stream = libc.fopencookie(None, b"rb", functions)
    libc.setvbuf(_POINTER(stream), buffer, _FULLY_BUFFERED, ctypes.c_size_t(MIB))
    try:
        yield stream
    finally:
        libc.fclose(_POINTER(stream))
        rewrite.close()
