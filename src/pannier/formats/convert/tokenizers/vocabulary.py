"""A vocabulary as llama.cpp stores it: one entry for each row of the embedding table."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pannier.formats.convert.checkpoint import damaged
from pannier.formats.convert.output import Keys
from pannier.formats.convert.tokenizers.files import AddedToken
from pannier.formats.values import Array, Kind


class TokenType(enum.IntEnum):
    """Numbered alike in llama.cpp and in SentencePiece's model files."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Entry(NamedTuple):
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0


def added_entries(tokens: Iterable[AddedToken]) -> dict[int, Entry]:
    return {
        token.id: Entry(
            token.content, TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        )
        for token in tokens
    }


@dataclass(frozen=True)
class Vocabulary:
    entries: list[Entry]
    # Keys under `tokenizer.ggml.` that say how to use the entries.
    settings: Keys

    @classmethod
    def of(cls, entries: Mapping[int, Entry], size: int, settings: Keys) -> "Vocabulary":
        """Tokens without a row are dropped. llama.cpp aborts on a repeat, so it becomes filler."""
        if any(n >= size and entry.type is TokenType.NORMAL for n, entry in entries.items()):
            raise damaged("the tokenizer", f"it has more tokens than the model's {size}")
        first_ids = {entries[n].text: n for n in sorted(entries, reverse=True)}
        kept = {n: entries[n] for n in first_ids.values()}
        return cls([kept.get(n) or _filler(n) for n in range(size)], settings)

    @property
    def tokens(self) -> list[str]:
        return [entry.text for entry in self.entries]

    def padded(self, size: int) -> "Vocabulary":
        fillers = map(_filler, range(len(self.entries), size))
        return Vocabulary([*self.entries, *fillers], self.settings)

    def known(self, candidates: Iterable[str | int | None]) -> list[int]:
        """The ids of those tokens, given by text or by id, that exist; in order, once each."""
        ids = {text: n for n, text in enumerate(self.tokens)}
        found = (ids.get(token) if isinstance(token, str) else token for token in candidates)
        return list(dict.fromkeys(n for n in found if n is not None and 0 <= n < len(ids)))

    def to_keys(self) -> Keys:
        keys: Keys = {
            **self.settings,
            "tokens": Array.of(Kind.STRING, self.tokens),
            "token_type": Array.of(Kind.INT32, [entry.type for entry in self.entries]),
        }
        if any(entry.score for entry in self.entries):
            keys["scores"] = Array.of(Kind.FLOAT32, [entry.score for entry in self.entries])
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _filler(token: int) -> Entry:
    # No tokenizer looks up a plain space, so no text can produce this.
    return Entry(f"[unused {token}]", TokenType.UNUSED)
