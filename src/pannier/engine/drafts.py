"""Guessing the next tokens from earlier text, and deciding how many guesses pay for themselves."""

from collections.abc import Sequence
from typing import NamedTuple

from pannier.core.footprint import MAX_DRAFT
from pannier.engine.transcript import Tokens

# Lengths of the repeated ending to look for. Longer predicts better, so each has its own rate.
_MATCH_PRIORS = {8: 0.8, 4: 0.55, 2: 0.3}
_SEARCHED_TOKENS = 16_384
_RATE_STEP = 0.1
# On two CPU cores, 1, 2, 4 and 8 tokens a step cost 22, 34, 52 and 81 ms.
TYPICAL_TOKEN_COST = 0.4
# A guess must beat its cost by this factor, so that noisy estimates err towards no draft.
_CAUTION = 1.15


class Guess(NamedTuple):
    tokens: Sequence[int]
    # The chance that the first token is right, then that each later one is, given those before.
    first_chance: float
    later_chance: float


class Drafter:
    """Learns from every guess, drafted or not, so that finding out when to draft costs nothing."""

    def __init__(self) -> None:
        self._rates = dict(_MATCH_PRIORS)
        self._pending: tuple[int, int, Sequence[int]] | None = None

    def guess(self, tokens: Tokens) -> Guess:
        self._score(tokens)
        for length in self._rates:
            if following := _after_last_repeat(tokens, length):
                self._pending = (length, len(tokens), following)
                rate = self._rates[length]
                return Guess(following, rate, (rate + max(self._rates.values())) / 2)
        return Guess((), 0, 0)

    def _score(self, tokens: Tokens) -> None:
        if self._pending:
            length, start, guessed = self._pending
            for expected, actual in zip(guessed, tokens[start:], strict=False):
                self._rates[length] += _RATE_STEP * ((expected == actual) - self._rates[length])
                if expected != actual:
                    break
        self._pending = None


def _after_last_repeat(tokens: Tokens, length: int) -> list[int]:
    """What followed the last earlier occurrence of the final `length` tokens."""
    recent, width = tokens[-_SEARCHED_TOKENS:], tokens.itemsize
    data = recent.tobytes()
    ending, end = data[-length * width :], len(data) - width
    while (found := data.rfind(ending, 0, end)) > 0 and found % width:
        end = found + len(ending) - 1
    if found < 0:
        return []
    following = recent[found // width + length :][:MAX_DRAFT].tolist()
    # Negative entries are an image's cells.
    return following if min(following, default=0) >= 0 else []


class StepCost:
    """A running straight-line fit of a step's time against its width."""

    _MEMORY = 0.98

    def __init__(self) -> None:
        self._sums = [0.0] * 5
        # The cost of one more token, as a share of a one-token step.
        self.token_cost = TYPICAL_TOKEN_COST

    def record(self, width: int, seconds: float) -> None:
        sample = (1, width, seconds, width * width, width * seconds)
        self._sums = [old * self._MEMORY + new for old, new in zip(self._sums, sample, strict=True)]
        count, widths, times, squares, products = self._sums
        spread = squares - widths * widths / count
        if count >= 10 and spread >= 20:
            slope = (products - widths * times / count) / spread
            single = (times - slope * (widths - count)) / count
            self.token_cost = min(max(slope / single, 0.02), 1.0) if single > 0 else 1.0


def worthwhile(guess: Guess, token_cost: float, width: int) -> int:
    """How many guessed tokens raise the expected tokens a second of a step already `width` wide."""
    expected, cost, chance = float(width), 1 + token_cost * (width - 1), guess.first_chance
    for count in range(len(guess.tokens)):
        if chance / token_cost <= _CAUTION * expected / cost:
            return count
        expected, cost, chance = expected + chance, cost + token_cost, chance * guess.later_chance
    return len(guess.tokens)
