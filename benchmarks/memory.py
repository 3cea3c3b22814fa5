"""Plans against measured peaks: python -m benchmarks.memory

Each case loads a model, fills its context, then fills its caches. The peak must stay under the
plan's `total` plus `cache`, and `total` at most 5% (or 32 MiB) above the peak with empty caches.
"""

import argparse
import itertools
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.report import hardware, table
from benchmarks.workloads import LABELS
from pannier.core.sizes import MIB
from tests.support.footprints import peak_of
from tests.support.models import create
from tests.support.reference import REFERENCE, copy_store
from tests.support.server import pannier_server

AXES = (("135M", "360M"), ("f16", "q8_0", "q4_0"), (512, 2048, 8192), ("f16", "q8_0"), (1, 8))
# Every value of every axis, without the hours that all 72 combinations take on two cores.
CASES = [
    ("135M", "f16", 512, "f16", 1),
    ("135M", "f16", 2048, "q8_0", 8),
    ("135M", "q8_0", 512, "q8_0", 8),
    ("135M", "q8_0", 8192, "f16", 1),
    ("135M", "q4_0", 2048, "f16", 1),
    ("135M", "q4_0", 8192, "q8_0", 8),
    ("360M", "f16", 512, "q8_0", 1),
    ("360M", "q8_0", 2048, "f16", 8),
    ("360M", "q4_0", 512, "f16", 8),
    ("360M", "q4_0", 2048, "q8_0", 1),
]


def words(seed, count):
    """A token each."""
    return "".join(random.Random(seed).choices([" red", " green", " blue", " black"], k=count))


def measure(server, model, context, kv_type, requests):
    options = {"num_ctx": context, "kv_cache_type": kv_type}
    (plan,) = server.post("/api/plan", model=model, options=options).json()["devices"]
    server.post("/api/generate", model=model, options=options).raise_for_status()
    pids = [server.loaded()[0]["pid"]]

    def fill(seed):
        server.generate(model, words(seed, context // requests - 20), options, raw=True)

    with peak_of(lambda: pids) as filled, ThreadPoolExecutor(requests) as pool:
        list(pool.map(fill, range(requests)))
    with peak_of(lambda: pids) as cached:
        server.generate(
            model, words(99, 400), options | {"num_predict": 40}, raw=True, format=LABELS
        )
    server.post("/api/generate", model=model, keep_alive=0)
    return plan["total"], plan["cache"], filled[0], max(filled[0], cached[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="run every combination")
    rows, passed = [], True
    with tempfile.TemporaryDirectory() as scratch:
        store, made = copy_store(REFERENCE / "store", Path(scratch) / "store"), set()
        with pannier_server(store, Path(scratch)) as server:
            server.http.timeout = None
            for case in itertools.product(*AXES) if parser.parse_args().all else CASES:
                size, weights, *sizes = case
                if (model := f"{size}:{weights}") not in made:
                    source = REFERENCE / "hf" / f"SmolLM2-{size}-Instruct"
                    made.add(create(server, model, source, quantize=weights))
                total, cache, filled, highest = measure(server, model, *sizes)
                is_good = highest <= total + cache and total - filled <= max(
                    0.05 * filled, 32 * MIB
                )
                passed &= is_good
                figures = (total, filled, total - filled, highest, total + cache)
                rows.append([*case, *(round(f / MIB) for f in figures), "yes" if is_good else "no"])
                print(rows[-1], file=sys.stderr, flush=True)
    header = ["Model", "Weights", "Context", "KV", "Requests", "`total`", "Peak", "Over by"]
    print(
        table([*header, "Peak with caches", "`total` + `cache`", "Met"], rows),
        f"\n\nMiB. {hardware()}",
    )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
