"""Releasing a reply's text in whole characters, and never any part of a stop string."""

import codecs
from collections.abc import Iterable


class StopScanner:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.matched: str | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held or self._decoder.getstate()[0])

    def feed(self, piece: bytes) -> str:
        """The text that is now safe to send. Sets `matched` at a stop string."""
        text = self._held + self._decoder.decode(piece)
        found = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if found:
            index, self.matched = min(found)
            self._held = ""
            return text[:index]
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held when the reply ends. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    """Where the end of `text` begins to spell `stop`, or the length of `text`."""
    index = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
