"""Memory over thousands of schema requests: python -m benchmarks.soak

Every schema is new and every tenth connection is dropped. Server and worker together may grow by
under 5 MiB after the first 500 requests, and the worker may not be replaced.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema

from benchmarks.report import table
from pannier.core.sizes import MIB
from tests.support.footprints import footprint
from tests.support.reference import REFERENCE, copy_store
from tests.support.server import pannier_server

WARM_UP = 500


def schema_for(number):
    kind = {"enum": [f"{name} {number}" for name in ("été", "naïve", "señor")]}
    values = [
        {"$ref": "#/$defs/Kind"},
        {"type": "integer", "minimum": number, "maximum": number + 5},
        {"type": "string", "pattern": f"^[a-f]{number}$"},
        {"anyOf": [{"type": "boolean"}, {"const": number}]},
    ]
    properties = {"a": values[number % len(values)]}
    return {"type": "object", "properties": properties, "required": ["a"], "$defs": {"Kind": kind}}


def ask(server, number):
    schema = schema_for(number)
    body = {"model": "smol135:q8", "messages": [{"role": "user", "content": f"{number}"}]}
    with server.http.stream("POST", "/api/chat", json=body | {"format": schema}) as response:
        if number % 10:
            chunks = [json.loads(line) for line in response.raise_for_status().iter_lines()]
            reply = "".join(chunk["message"]["content"] for chunk in chunks)
            jsonschema.validate(json.loads(reply), schema)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    count, rows = parser.parse_args().requests, []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(8) as pool:
        store = copy_store(REFERENCE / "store", Path(scratch) / "store")
        with pannier_server(store, Path(scratch)) as server:
            for start in range(0, count, WARM_UP):
                list(pool.map(lambda number: ask(server, number), range(start, start + WARM_UP)))
                sizes = [footprint([pid]) / MIB for pid in (server.pid, server.loaded()[0]["pid"])]
                rows.append([start + WARM_UP, *(round(size, 1) for size in sizes)])
                print(rows[-1], file=sys.stderr, flush=True)
            was_replaced = "recycle" in server.log() or "death" in server.log()
    growth = max(sum(row[1:]) for row in rows) - sum(rows[0][1:])
    print(table(["Requests", "Server, MiB", "Worker, MiB"], rows))
    print(f"\nGrowth after {WARM_UP}: {growth:.1f} MiB. Worker replaced: {was_replaced}.")
    sys.exit(growth >= 5 or was_replaced)


if __name__ == "__main__":
    main()
