"""Byte sizes as people type and read them."""

import re
from decimal import Decimal

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes?)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """`GB` is decimal; `GiB`, `Gi` and a bare `G` are binary, as in Docker and systemd."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 1.5GiB, 512M, 2 GB or in bytes")
    number, prefix, ending = match.groups()
    if not prefix:
        return int(Decimal(number))
    base = 1000 if ending.lower() == "b" else 1024
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def format_size(size: int) -> str:
    """Memory, to the megabyte below 1 GiB."""
    if abs(size) >= GIB:
        return f"{size / GIB:.2f} GiB"
    if abs(size) >= MIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / KIB:.0f} KiB" if abs(size) >= KIB else f"{size} B"
