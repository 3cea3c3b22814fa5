"""Requests at the edge of what the engine can take."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest

from pannier.core import messages as m
from pannier.core.constraint import Constraint
from pannier.core.errors import AllocationError, PannierError
from pannier.engine.grammar import Grammars
from pannier.engine.reply import LEAST_LOGPROB, Reply
from pannier.engine.transcript import token_array
from pannier.native.library import log
from pannier.native.model import Mode, Model, load_failure
from tests.engine.rig import GREEDY, files_of, text_of
from tests.support.tiny_checkpoints import convert_folder, write_decoder

WORDS = Constraint('start: ("alpha," | "beta,"){12} "end"')


def bare_reply(vocabulary, sampling=GREEDY, grammar=None, **fields):
    request = m.Generate("", 64, 8, sampling, **fields)
    return Reply(request, token_array([5]), vocabulary, grammar)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e300, 1e-320, -1e300])
def test_extreme_options_still_give_a_valid_reply(size, make_rig):
    rig = make_rig("plain")
    grammar = Grammars(rig.model.vocabulary.grammar_tokenizer()).start(WORDS)
    penalties = {"repeat_penalty": size, "presence_penalty": size, "frequency_penalty": -size}
    sampling = m.Sampling(temperature=size, seed=1, logit_bias={100: size}, **penalties)
    assert text_of(rig.run([5], 99, grammar=grammar, sampling=sampling)).endswith(",end")


def test_logits_that_are_not_finite_never_reach_the_client(make_rig):
    vocabulary = make_rig("plain").model.vocabulary
    logits = np.full(vocabulary.size, np.nan, np.float32)
    with pytest.raises(PannierError, match="NaN"):
        bare_reply(vocabulary, m.Sampling(min_p=0.1)).extend(logits)
    logits[:], logits[100] = -np.inf, 1
    (reply := bare_reply(vocabulary, top_logprobs=2)).extend(logits)
    assert [value for _, value in reply.take_output().logprobs[0].top] == [0, LEAST_LOGPROB]


def test_the_token_that_ends_the_thinking_brings_no_text_past_it(make_rig):
    vocabulary = make_rig("smol").model.vocabulary
    grammars = Grammars(vocabulary.grammar_tokenizer())
    grammar = grammars.start(Constraint('start: "1" | "2"', after=">"))
    logits = np.zeros(vocabulary.size, np.float32)
    logits[vocabulary.tokenize("><") + vocabulary.tokenize(">")] = 9, 8
    (reply := bare_reply(vocabulary, grammar=grammar)).extend(logits)
    assert reply.take_output().text == ">"


def test_a_very_long_run_of_one_character_is_tokenized(tmp_path):
    write_decoder(tmp_path)
    (tmp_path / "out").mkdir()
    path = Path(convert_folder(tmp_path, tmp_path / "out").model)
    # This pre-tokenizer is one that llama.cpp leaves to std::regex.
    data = path.read_bytes()
    assert data.count(b"gpt-2") == 1
    path.write_bytes(data.replace(b"gpt-2", b"bloom"))
    with contextlib.closing(Model(files_of(path), Mode.VOCABULARY)) as model:
        text = "a" * 100_000 + "<|im_end|>"
        tokens = model.vocabulary.tokenize(text)
        assert model.vocabulary.detokenize(tokens) == text
        assert tokens[-1:] == model.vocabulary.tokenize("<|im_end|>")


def test_bad_alloc_is_blamed_on_memory():
    log.clear()
    log.errors.append("llama_model_load: error loading model: std::bad_alloc")
    assert isinstance(load_failure("the model"), AllocationError)


@pytest.mark.parametrize("kind", ["plain", "window", "recurrent", "hybrid"])
def test_random_shifts_drafts_and_grammars(kind, make_rig):
    rig, chance, jobs = make_rig(kind, cells=256, sequences=3, batch=32), random.Random(1), {}
    grammars = Grammars(rig.model.vocabulary.grammar_tokenizer())
    for _ in range(16):
        grammar = chance.choice([None, grammars.start(WORDS)])
        job = rig.submit(
            [9, 8, 7, 6] * chance.randint(1, 64),
            99 if grammar else 30,
            grammar=grammar,
            limit=chance.choice([8, 64, 256]),
            keep=chance.choice([-1, 4, 1000]),
            top_logprobs=chance.choice([None, 1]),
        )
        jobs[job] = grammar
        for _ in range(chance.randint(0, 12)):
            rig.step()
    rig.finish()
    assert any(job.discarded for job in jobs)
    for job, grammar in jobs.items():
        assert text_of(job).count(",") == 12 if grammar else job.reply.length == 30
