"""Reading the server's log, which rotates by renaming `server.log` to `server.log.1`."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_POLL_SECONDS = 0.2


def last_lines(path: Path, count: int | None = None) -> deque[str]:
    lines = _rotated_lines(path, count)
    with contextlib.suppress(FileNotFoundError), _open(path) as file:
        lines.extend(file)
    return lines


def follow_log(path: Path, count: int) -> Iterator[str]:
    """The last `count` lines, then every new one, for ever."""
    backlog = _rotated_lines(path, count) if path.exists() else None
    while True:
        with contextlib.suppress(FileNotFoundError), _open(path) as file:
            if backlog is not None:
                backlog.extend(file)
                yield from backlog
                backlog = None
            while _is_current(path, file):
                yield from file
                time.sleep(_POLL_SECONDS)
            yield from file
        time.sleep(_POLL_SECONDS)


def _rotated_lines(path: Path, count: int | None) -> deque[str]:
    with contextlib.suppress(FileNotFoundError), _open(path.with_name(f"{path.name}.1")) as file:
        return deque(file, count)
    return deque(maxlen=count)


def _is_current(path: Path, file: TextIO) -> bool:
    """False once the file has been renamed, deleted or emptied."""
    try:
        named = path.stat()
    except FileNotFoundError:
        return False
    position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return os.path.samestat(named, os.fstat(file.fileno())) and named.st_size >= position


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8", errors="replace")
