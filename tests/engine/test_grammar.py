import json

import numpy as np
import pytest

from pannier.chat import plain_reply
from pannier.core.constraint import Constraint
from pannier.core.messages import Sampling
from pannier.engine.grammar import CACHED_GRAMMARS, Grammars
from tests.engine.rig import PlainLoop, logprobs_of, reply_of, text_of

LABEL = {
    "type": "object",
    "properties": {"sentiment_of_review": {"enum": ["positive", "négatif"]}},
    "required": ["sentiment_of_review"],
}


def constrained(rig, constraint, text="Review: lovely!\nJSON:", count=40, **fields):
    vocabulary = rig.model.vocabulary
    grammar = Grammars(vocabulary.grammar_tokenizer()).start(constraint)
    rig.steps = 0
    return rig.run(vocabulary.tokenize(text), count, grammar=grammar, **fields)


@pytest.mark.parametrize("kind", ["smol", "hybrid"])
def test_forced_text_takes_no_step_of_its_own(kind, make_rig):
    rig = make_rig(kind)
    job = constrained(rig, plain_reply(LABEL).constraint, count=60)
    assert json.loads(text_of(job))["sentiment_of_review"] in ("positive", "négatif")
    assert job.answers[-1].reason == "stop"
    assert job.answers[-1].usage.output_tokens == len(reply_of(job)) > 8
    assert rig.steps <= len(reply_of(job)) / 4


def test_forced_tokens_have_their_true_logprobs(make_rig, model_path):
    rig = make_rig("smol")
    job = constrained(rig, plain_reply(LABEL).constraint, top_logprobs=0)
    reply, plain = reply_of(job), PlainLoop(model_path("smol"), 0)
    rows = plain.logits(job.transcript.tokens[: job.accepted.prompt_tokens], reply)
    plain.close()
    expected = [row[t] - np.logaddexp.reduce(row) for t, row in zip(reply, rows, strict=True)]
    assert [entry.logprob for entry in logprobs_of(job)] == pytest.approx(expected, abs=0.5)
    assert rig.steps < len(reply) / 2


def test_a_reply_cut_short_says_length(make_rig):
    rig, constraint = make_rig("smol"), plain_reply(LABEL).constraint
    assert constrained(rig, constraint, count=3).answers[-1].reason == "length"
    assert constrained(rig, constraint, stop=("review",)).answers[-1].reason == "length"


def test_the_grammar_starts_after_the_thinking_ends(make_rig):
    constraint = Constraint('start: "yes" | "no"', after="black")
    job = constrained(make_rig("smol"), constraint, "red green blue black white " * 4 + "red")
    assert text_of(job) in (" green blue blackyes", " green blue blackno")


def test_a_literal_may_hold_special_tokens(make_rig):
    rig = make_rig("smol")
    job = constrained(rig, Constraint("start: literal_0", literals=('a"<|im_start|>b',)))
    assert text_of(job) == 'a"<|im_start|>b'
    assert rig.model.vocabulary.tokenize("<|im_start|>")[0] in reply_of(job)


def test_json_mode_stops_when_the_value_closes_with_bounded_whitespace(make_rig):
    """Case J1, on a model that has never heard of JSON."""
    rig = make_rig("plain")
    for seed in range(20):
        sampling = Sampling(seed=seed, temperature=5, top_k=0, top_p=1)
        job = constrained(rig, plain_reply("json").constraint, count=200, sampling=sampling)
        text = text_of(job)
        assert text.startswith("{")
        assert "\n" not in text
        if job.reply.end == "stop":
            assert isinstance(json.loads(text), dict)
        else:
            assert job.reply.length == 200


def test_the_cache_of_grammars_is_bounded(make_rig):
    grammars = Grammars(make_rig("plain").model.vocabulary.grammar_tokenizer())
    for number in range(3 * CACHED_GRAMMARS):
        grammars.start(Constraint(f'start: "{number}"'))
    assert len(grammars._compiled) == CACHED_GRAMMARS
