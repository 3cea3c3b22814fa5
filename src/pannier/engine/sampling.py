"""Choosing a token from a row of logits, in llama.cpp's order of filters.

Nothing here sorts or exponentiates the whole vocabulary unless the options demand it.
"""

import random
from collections import Counter

import msgspec
import numpy as np
import numpy.typing as npt

from pannier.core.messages import Sampling
from pannier.engine.backend import Floats
from pannier.engine.transcript import Tokens

Ids = npt.NDArray[np.intp]
Mask = npt.NDArray[np.bool_]
Weights = npt.NDArray[np.float64]

_FOLDS = 64
_FIRST_NUCLEUS = 256
# A penalty or bias this large already decides alone. Far larger ones overflow a float32 logit.
_DECISIVE = 1e9


def top_indices(values: Floats, count: int) -> Ids:
    """Indices of the largest values, largest first."""
    columns = len(values) // _FOLDS
    if count * 4 <= columns:
        # The winners lie in the columns with the largest maxima, which one fast pass finds.
        folded = values[: columns * _FOLDS].reshape(_FOLDS, columns)
        best = np.argpartition(folded.max(axis=0), -count)[-count:]
        in_best = (best + columns * np.arange(_FOLDS)[:, None]).ravel()
        candidates = np.concatenate([in_best, np.arange(columns * _FOLDS, len(values))])
    else:
        candidates = np.arange(len(values))
    if count < len(candidates):
        candidates = candidates[np.argpartition(values[candidates], -count)[-count:]]
    return candidates[np.lexsort((candidates, -values[candidates]))]


def log_total(logits: Floats) -> float:
    """What to subtract from a logit to get a log-probability."""
    highest = logits.max()
    return float(highest + np.log(np.exp(logits - highest).sum()))


def _bounded(options: Sampling) -> Sampling:
    """The same choices, by arithmetic that keeps finite logits finite."""

    def clip(value: float, least: float = -_DECISIVE) -> float:
        return min(max(value, least), _DECISIVE)

    repeat = options.repeat_penalty
    return msgspec.structs.replace(
        options,
        temperature=clip(options.temperature, 1 / _DECISIVE) if options.temperature > 0 else 0,
        repeat_penalty=clip(repeat, 1 / _DECISIVE) if repeat > 0 else 1,
        presence_penalty=clip(options.presence_penalty),
        frequency_penalty=clip(options.frequency_penalty),
        logit_bias={token: clip(bias) for token, bias in options.logit_bias.items()},
    )


class Sampler:
    def __init__(self, options: Sampling) -> None:
        self._options = options = _bounded(options)
        self._random = random.Random(options.seed if options.seed >= 0 else None)
        self._biased = np.array(list(options.logit_bias), np.intp)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)
        self.is_greedy = options.temperature <= 0 or options.top_k == 1

    def adjust(self, logits: Floats, history: Tokens) -> None:
        """Apply biases and penalties in place, touching only the tokens they name."""
        options = self._options
        if len(self._biased):
            logits[self._biased] += self._biases
        penalties = (
            options.repeat_penalty - 1,
            options.presence_penalty,
            options.frequency_penalty,
        )
        if not options.repeat_last_n or not any(penalties):
            return
        counts = Counter(
            history[-options.repeat_last_n :] if options.repeat_last_n > 0 else history
        )
        recent = [token for token in counts if token >= 0]
        values = logits[recent]
        values *= np.where(values > 0, 1 / options.repeat_penalty, options.repeat_penalty)
        if options.frequency_penalty:
            values -= options.frequency_penalty * np.array([counts[token] for token in recent])
        logits[recent] = values - options.presence_penalty

    def choose(self, logits: Floats, allowed: Mask | None = None) -> int:
        """Draw exactly once, so that a seed gives the same reply however steps are grouped."""
        if allowed is None:
            return self._draw(logits)
        if np.count_nonzero(allowed) * 2 < len(allowed):
            ids = np.flatnonzero(allowed)
            return int(ids[self._draw(logits[ids])])
        logits[np.flatnonzero(~allowed)] = -np.inf
        return self._draw(logits)

    def _draw(self, logits: Floats) -> int:
        if self.is_greedy:
            return int(logits.argmax())
        ids = self._survivors(logits)
        values = logits[ids].astype(np.float64)
        cumulative = np.exp((values - values.max()) / self._options.temperature).cumsum()
        index = cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")
        return int(ids[min(index, len(ids) - 1)])

    def _survivors(self, logits: Floats) -> Ids:
        options = self._options
        if options.top_k > 0 or options.typical_p < 1:
            ids = top_indices(logits, options.top_k if options.top_k > 0 else len(logits))
            if options.typical_p < 1:
                ids = ids[_typical(_softmax(logits[ids]), options.typical_p)]
            if options.top_p < 1:
                ids = ids[: _softmax(logits[ids]).cumsum().searchsorted(options.top_p) + 1]
        elif options.top_p < 1:
            ids = _nucleus(logits, options.top_p)
        else:
            ids = np.arange(len(logits))
        if options.min_p > 0:
            values = logits[ids]
            # Negated so that NaN survives, for the caller to report.
            ids = ids[~(values < values.max() + np.log(min(options.min_p, 1)))]
        return ids


def _softmax(logits: Floats) -> Weights:
    weights: Weights = np.exp(logits - logits.max(), dtype=np.float64)
    weights /= weights.sum()
    return weights


def _typical(probabilities: Weights, mass: float) -> Ids:
    """The tokens whose surprise is nearest the entropy, in their original order."""
    surprise = -np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    order = np.abs(surprise - probabilities @ surprise).argsort(kind="stable")
    return np.sort(order[: probabilities[order].cumsum().searchsorted(mass, side="right") + 1])


def _nucleus(logits: Floats, mass: float) -> Ids:
    total, count = log_total(logits), _FIRST_NUCLEUS
    while True:
        ids = top_indices(logits, count)
        cumulative = np.exp(logits[ids] - total, dtype=np.float64).cumsum()
        if cumulative[-1] >= mass or count >= len(logits):
            return ids[: cumulative.searchsorted(mass) + 1]
        count *= 8
