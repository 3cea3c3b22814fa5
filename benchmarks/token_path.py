"""Where a token's time goes: python -m benchmarks.token_path

Pannier's own time outside llama.cpp, what structured output gains from each of its two measures,
and how two models share the cores.
"""

import contextlib
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import psutil

from benchmarks import peers, workloads
from benchmarks.report import hardware, table
from pannier.chat import plain_reply
from pannier.core import messages as m
from pannier.core.constraint import Constraint
from pannier.engine.grammar import Grammar, Grammars
from pannier.engine.sampling import Sampler
from pannier.engine.transcript import token_array
from pannier.native.library import llama
from tests.engine.rig import Rig
from tests.support.models import weights_path
from tests.support.reference import REFERENCE, copy_store
from tests.support.server import pannier_server

TOKENS = 300


def engine_milliseconds(rig):
    """A step, and framing its answers, less the time inside `llama_decode`."""
    inside, decode = [], llama.llama_decode

    def timed(*arguments):
        started = time.perf_counter()
        code = decode(*arguments)
        inside.append(time.perf_counter() - started)
        return code

    sampling = m.Sampling(seed=1, logit_bias=dict.fromkeys(rig.model.vocabulary.ends, -100))
    job = rig.submit(rig.model.vocabulary.tokenize(workloads.essay(1)), TOKENS, sampling=sampling)
    with mock.patch.object(llama, "llama_decode", timed):
        started = time.perf_counter()
        while rig.engine.has_work:
            b"".join(m.frame(*answer) for answers in rig.engine.step() for answer in answers)
        return (time.perf_counter() - started - sum(inside)) / job.reply.length * 1000


def sampling_milliseconds(size):
    logits = np.random.default_rng(0).normal(0, 3, size).astype(np.float32)
    sampler, history, started = Sampler(m.Sampling()), token_array(range(64)), time.perf_counter()
    for _ in range(TOKENS):
        sampler.adjust(logits, history)
        sampler.choose(logits)
    return (time.perf_counter() - started) / TOKENS * 1000


def server_milliseconds(server):
    process, peer = psutil.Process(server.pid), peers.OllamaApi(server.http)
    peer.complete(workloads.essay(0), 4)
    before = sum(process.cpu_times()[:2])
    tokens = sum(peer.complete(workloads.essay(n), TOKENS).output_tokens for n in (1, 2))
    return (sum(process.cpu_times()[:2]) - before) / tokens * 1000


def classification(rig, constraint, skip_forced):
    """Mean seconds and steps for a text."""
    grammars, rig.steps = Grammars(rig.model.vocabulary.grammar_tokenizer()), 0
    no_skipping = mock.patch.object(Grammar, "forced", return_value=[])
    with contextlib.nullcontext() if skip_forced else no_skipping:
        started = time.perf_counter()
        for review in workloads.REVIEWS:
            prompt = rig.model.vocabulary.tokenize(workloads.classification_prompt(0, review))
            rig.run(prompt, 100, grammar=grammars.start(constraint), speculate=False)
        return (time.perf_counter() - started) / len(workloads.REVIEWS), rig.steps / len(
            workloads.REVIEWS
        )


def structured_rows(rig):
    compact = plain_reply(workloads.LABELS).constraint
    ways = {
        "Free whitespace, a step for each token": (
            Constraint(f"start: %json {json.dumps(workloads.LABELS)}"),
            False,
        ),
        "Compact whitespace": (compact, False),
        "Compact, and forced text skipped": (compact, True),
    }
    rounds = [{name: classification(rig, *way) for name, way in ways.items()} for _ in range(3)]
    return [
        [name, round(median(r[name][0] for r in rounds) * 1000), round(rounds[0][name][1], 1)]
        for name in ways
    ]


def two_models(server):
    """How long two models take answering at once, over how long they take in turn."""
    peer, models = peers.OllamaApi(server.http), ["smol135:q8", "smol135:f16"]

    def seconds(workers, number):
        started = time.perf_counter()
        with ThreadPoolExecutor(workers) as pool:
            list(
                pool.map(
                    lambda model: peer.complete(workloads.essay(number), 64, model=model), models
                )
            )
        return time.perf_counter() - started

    seconds(1, 0)
    return median(seconds(2, number) / seconds(1, number) for number in range(1, 4))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        store = copy_store(REFERENCE / "store", Path(scratch) / "store")
        with pannier_server(store, Path(scratch)) as server:
            in_server, together = server_milliseconds(server), two_models(server)
        with contextlib.closing(
            Rig(weights_path(store, *peers.MODEL.split(":")), 4096, 8, 512)
        ) as rig:
            rig.decoder.set_threads(psutil.cpu_count(logical=False))
            in_worker, structured = engine_milliseconds(rig), structured_rows(rig)
    rows = [
        ["Worker, outside llama.cpp", f"{in_worker:.2f}"],
        ["Server process, CPU time", f"{in_server:.2f}"],
        ["Default sampling alone, on 262,144 tokens", f"{sampling_milliseconds(262_144):.2f}"],
    ]
    print(table(["Own time", "ms a token"], rows), "\n")
    print(table(["Classifying a text", "ms", "Steps"], structured), "\n")
    print(f"Two models at once take {together:.2f} of the time they take in turn.\n\n{hardware()}")


if __name__ == "__main__":
    main()
