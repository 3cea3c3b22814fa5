"""Times and counts as people read them."""

import time
from datetime import datetime

_DAY = 86400
_SPANS = {
    "year": 365 * _DAY,
    "month": 30 * _DAY,
    "week": 7 * _DAY,
    "day": _DAY,
    "hour": 3600,
    "minute": 60,
    "second": 1,
}
# A model kept for ever expires in about 292 years.
_FOR_EVER = 20 * _SPANS["year"]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def relative_time(stamp: str) -> str:
    """An RFC 3339 time, as `3 days ago` or `4 minutes from now`."""
    ahead = datetime.fromisoformat(stamp).timestamp() - time.time()
    if ahead > _FOR_EVER:
        return "Forever"
    for unit, seconds in _SPANS.items():
        if count := int(abs(ahead) // seconds):
            return f"{counted(count, unit)} {'from now' if ahead > 0 else 'ago'}"
    return "now"


def duration(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e9:.3f}s" if nanoseconds >= 1e9 else f"{nanoseconds / 1e6:.1f}ms"
