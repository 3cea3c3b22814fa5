"""Guessing the next tokens from earlier text, and deciding how many guesses pay for themselves."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pannier.core.footprint import MAX_DRAFT
from pannier.engine.transcript import Tokens

# The chance that a repeat of at least this many tokens goes on, until a reply shows its own.
_REPEAT_PRIORS = {16: 0.92, 8: 0.85, 4: 0.65, 2: 0.35}
_SEARCHED_TOKENS = 16_384
_RATE_STEP = 0.06
_COST_STEP = 0.2
# A draft must promise this much more than no draft, so that noisy estimates err towards none.
_CAUTION = 1.1

Cost = Callable[[int], float]


class Guess(NamedTuple):
    tokens: Sequence[int]
    # The chance that each token is right, given that those before it are.
    chances: Sequence[float]


class Drafter:
    """Learns from every guess, drafted or not, so that finding out when to draft costs nothing."""

    def __init__(self) -> None:
        self._rates = dict(_REPEAT_PRIORS)
        self._pending: tuple[int, int, Sequence[int]] | None = None

    def guess(self, tokens: Tokens) -> Guess:
        self._score(tokens)
        repeat, following = _after_longest_repeat(tokens)
        self._pending = (repeat, len(tokens), following) if following else None
        return Guess(following, [self._rates[_class(repeat + n)] for n in range(len(following))])

    def _score(self, tokens: Tokens) -> None:
        if self._pending:
            repeat, start, guessed = self._pending
            for n, (expected, actual) in enumerate(zip(guessed, tokens[start:], strict=False)):
                length = _class(repeat + n)
                self._rates[length] += _RATE_STEP * ((expected == actual) - self._rates[length])
                if expected != actual:
                    break


def _class(repeat: int) -> int:
    return next(length for length in _REPEAT_PRIORS if length <= repeat)


def _after_longest_repeat(tokens: Tokens) -> tuple[int, list[int]]:
    """The length of the longest ending seen before, and what followed it the last time."""
    recent, width = tokens[-_SEARCHED_TOKENS:], tokens.itemsize
    data, repeat, after = recent.tobytes(), 0, len(recent)
    for length in reversed(_REPEAT_PRIORS):
        ending, end = data[-length * width :], len(data) - width
        while (found := data.rfind(ending, 0, end)) > 0 and found % width:
            end = found + len(ending) - 1
        if found < 0:
            break
        repeat, after = length, found // width + length
    while (
        0 < repeat < min(after, max(_REPEAT_PRIORS))
        and recent[after - repeat - 1] == recent[-repeat - 1]
    ):
        repeat += 1
    following = recent[after : after + MAX_DRAFT].tolist()
    # Negative entries are an image's cells.
    return repeat, following if min(following, default=0) >= 0 else []


def typical_cost(width: int) -> float:
    """In one-token steps. On two CPU cores, 2, 4 and 8 tokens cost about 2, 3 and 4."""
    # The kernels work in tiles of four tokens, and a part of a tile costs no less than a whole.
    return 1 + 0.9 * math.log2(width if width <= 2 else -(-width // 4) * 4)


class StepCosts:
    """The measured cost of each width. It is far from a line: kernels change, and work in tiles."""

    def __init__(self) -> None:
        self._unit_seconds = 0.0
        self._costs: dict[int, float] = {}

    def record(self, width: int, seconds: float) -> None:
        unit = self._unit_seconds = self._unit_seconds or seconds / typical_cost(width)
        if width == 1:
            self._unit_seconds = _nudged(unit, seconds)
        else:
            self._costs[width] = _nudged(self.of(width), seconds / unit)

    def of(self, width: int) -> float:
        if width in self._costs or width == 1 or not self._costs:
            return self._costs.get(width, typical_cost(width))
        nearest = min(self._costs, key=lambda known: abs(known - width))
        scale = max(0, self._costs[nearest] - 1) / (typical_cost(nearest) - 1)
        return 1 + (typical_cost(width) - 1) * scale


def _nudged(estimate: float, sample: float) -> float:
    """Interference only ever slows a step, so believe a fast sample sooner than a slow one."""
    step = 0.5 if sample < estimate else _COST_STEP
    return estimate + step * (min(sample, 2 * estimate) - estimate)


def worthwhile(chances: Sequence[float], cost: Cost, width: int) -> int:
    """How many guessed tokens give a step that is already `width` wide the most tokens a second."""
    best, best_rate = 0, _CAUTION * width / cost(width)
    expected, chance = float(width), 1.0
    for count, next_chance in enumerate(chances, 1):
        chance *= next_chance
        expected += chance
        if (rate := expected / cost(width + count)) > best_rate:
            best, best_rate = count, rate
    return best
