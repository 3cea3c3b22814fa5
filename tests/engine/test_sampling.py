import ctypes
from collections import Counter

import llama_cpp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.core.messages import Sampling
from pannier.engine.sampling import Sampler, top_indices
from pannier.engine.stops import StopScanner
from pannier.engine.transcript import token_array

seeded = settings(derandomize=True, deadline=None, max_examples=200)


def logits(size, seed=0):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


@pytest.mark.parametrize("size", [5, 259, 49_153, 262_144])
@pytest.mark.parametrize("count", [1, 40, 1000])
def test_top_indices_equal_a_full_sort(size, count):
    values = logits(size)
    assert (
        top_indices(values, count).tolist() == np.argsort(-values, kind="stable")[:count].tolist()
    )


def llama_cpp_distribution(values, options, history):
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    penalties = options.repeat_penalty, options.frequency_penalty, options.presence_penalty
    for stage in (
        llama_cpp.llama_sampler_init_penalties(len(values), options.repeat_last_n, *penalties),
        llama_cpp.llama_sampler_init_top_k(options.top_k),
        llama_cpp.llama_sampler_init_typical(options.typical_p, 1),
        llama_cpp.llama_sampler_init_top_p(options.top_p, 1),
        llama_cpp.llama_sampler_init_min_p(options.min_p, 1),
        llama_cpp.llama_sampler_init_temp(options.temperature),
    ):
        llama_cpp.llama_sampler_chain_add(chain, stage)
    for token in history:
        llama_cpp.llama_sampler_accept(chain, token)
    data = (llama_cpp.llama_token_data * len(values))(*[(n, v, 0) for n, v in enumerate(values)])
    candidates = llama_cpp.llama_token_data_array(data, len(values), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(candidates))
    weights = {item.id: np.exp(item.logit) for item in candidates.data[: candidates.size]}
    llama_cpp.llama_sampler_free(chain)
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"top_k": 0, "top_p": 0.6, "temperature": 1.3},
        {"top_k": 0, "top_p": 1.0, "min_p": 0.1},
        {"typical_p": 0.5, "top_p": 1.0},
        {
            "repeat_penalty": 1.5,
            "frequency_penalty": 0.3,
            "presence_penalty": 0.4,
            "repeat_last_n": 3,
        },
    ],
)
def test_draws_follow_llama_cpps_own_sampler(changes):
    values, options = logits(600), Sampling(seed=1, **changes)
    history = token_array(np.argsort(-values)[[3, 0, 0, 1]])
    expected = llama_cpp_distribution(values, options, history)
    sampler = Sampler(options)
    sampler.adjust(values, history)
    drawn = Counter(sampler.choose(values) for _ in range(3000))
    assert drawn.keys() <= expected.keys()
    assert max(abs(drawn[token] / 3000 - share) for token, share in expected.items()) < 0.03


@pytest.mark.parametrize("share", [0.01, 0.9])
def test_only_allowed_tokens_are_drawn(share):
    allowed = np.random.default_rng(1).random(2000) < share
    sampler = Sampler(Sampling(seed=1, temperature=3, top_k=0, top_p=1))
    assert all(allowed[sampler.choose(logits(2000), allowed)] for _ in range(200))


def test_logit_bias_is_added():
    sampler, values = Sampler(Sampling(temperature=0, logit_bias={7: 100})), logits(100)
    sampler.adjust(values, token_array())
    assert sampler.choose(values) == 7


@seeded
@given(st.text("ab é😀", max_size=20), st.text("ab é😀", min_size=1, max_size=3), st.data())
def test_text_is_whole_characters_up_to_the_stop_however_it_is_split(text, stop, data):
    encoded, scanner, sent = text.encode(), StopScanner([stop]), ""
    while encoded and scanner.matched is None:
        size = data.draw(st.integers(1, 5))
        sent += scanner.feed(encoded[:size])
        encoded = encoded[size:]
    assert sent + scanner.flush() == text.split(stop)[0]
    assert scanner.matched == (stop if stop in text else None)
