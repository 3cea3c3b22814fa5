"""Rotary position settings, which llama.cpp takes as keys or as a tensor of frequency divisors."""

import math

import msgspec
import numpy as np

from pannier.formats.convert.checkpoint import Count, Positive, unsupported
from pannier.formats.convert.output import Keys, Tensor
from pannier.formats.convert.safetensors import Floats
from pannier.formats.ggml import F32


class Rope(msgspec.Struct):
    """`rope_scaling`, or `rope_parameters` as transformers 5 calls it."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @property
    def method(self) -> str:
        return self.rope_type or self.type or "default"


def scaling_keys(rope: Rope, context_length: int, architecture: str) -> Keys:
    # Dynamic scaling does nothing within the trained length.
    if rope.method in ("default", "dynamic"):
        return {}
    if (rope.method, architecture) == ("llama3", "llama"):
        return {}
    keys: Keys = {"rope.scaling.type": rope.method, "rope.scaling.factor": rope.factor}
    if rope.method == "linear":
        return keys
    if rope.method != "yarn":
        raise unsupported(f"{rope.method!r} rope scaling")
    tuning = (rope.beta_fast, rope.beta_slow, rope.attention_factor, rope.mscale_all_dim)
    if tuning != (32, 1, None, None) or not rope.truncate:
        raise unsupported("non-default YaRN settings")
    original = rope.original_max_position_embeddings or context_length
    return keys | {"rope.scaling.original_context_length": original}


def scaling_tensors(rope: Rope, theta: float, head_width: int) -> list[Tensor]:
    """Llama 3.1 slows the long wavelengths by `factor`, keeps the short and blends between."""
    if rope.method != "llama3":
        return []
    wavelengths = 2 * math.pi * theta ** (np.arange(0, head_width, 2) / head_width)
    turns = (rope.original_max_position_embeddings or 8192) / wavelengths
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    divisors = (1 / ((1 - kept) / rope.factor + kept)).astype(np.float32)
    return [Tensor("rope_freqs.weight", divisors.shape, F32, lambda: [divisors])]


def interleave_halves(rows: Floats, head_width: int) -> Floats:
    """transformers rotates row i of a head with row i + half; llama.cpp's Llama, with i + 1."""
    return rows.reshape(-1, 2, head_width // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
