"""A request's tokens: its prompt, then its reply. One token stands for each KV cell."""

from array import array
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from pannier.engine.backend import Image

Tokens: TypeAlias = "array[int]"


def token_array(tokens: Iterable[int] = ()) -> Tokens:
    return array("q", tokens)


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int64, length) != np.frombuffer(second, np.int64, length)
    index = int(differs.argmax())
    return index if differs[index] else length


class Transcript:
    """An image's cells hold a negative hash of its content, so prefixes compare like text."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens = token_array(tokens)
        self.images: list[Image] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def add_image(self, digest: bytes, cells: int, positions: int, source: object) -> None:
        self.images.append(Image(len(self.tokens), cells, positions, source))
        self.tokens.extend([-1 - int.from_bytes(digest[:7])] * cells)

    def position(self, index: int) -> int:
        return index - sum(i.cells - i.positions for i in self.images if i.end <= index)

    def image_around(self, index: int) -> Image | None:
        """The image that a cut at `index` would split."""
        return next((i for i in self.images if i.start < index < i.end), None)

    def next_image(self, index: int) -> Image | None:
        return next((i for i in self.images if i.start >= index), None)

    def reusable_prefix(self, held: Tokens) -> int:
        """How much of `held` serves. The last token is always decoded, for its logits."""
        length = min(common_length(self.tokens, held), len(self.tokens) - 1)
        image = self.image_around(length)
        return image.start if image else length

    def cut(self, start: int, end: int) -> tuple[int, int]:
        """Remove a range, widened to whole images, and return it."""
        if image := self.image_around(start):
            start = image.start
        if image := self.image_around(end):
            end = image.end
        del self.tokens[start:end]
        before = [i for i in self.images if i.end <= start]
        after = [replace(i, start=i.start - (end - start)) for i in self.images if i.start >= end]
        self.images = before + after
        return start, end
