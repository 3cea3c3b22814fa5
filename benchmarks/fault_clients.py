"""The fault run's clients, and the tally of how their requests end."""

import asyncio
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

ANSWERED, DROPPED, FAILED = "answered", "dropped by the client", "ended in an error message"
CUT_OFF, HUNG = "cut off with no message", "hung"
OUTCOMES = (ANSWERED, DROPPED, FAILED, CUT_OFF, HUNG)
# One thread each: where threads outnumber cores they spin, and a slow server would look hung.
OPTIONS = {"num_ctx": 1024, "temperature": 0, "num_thread": 1}

_DROP_SHARE = 0.15
_LONGEST_PAUSE = 2.0


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)

    def fail(self, message: str) -> str:
        self.errors[in_general(message)] += 1
        return FAILED


def in_general(message: str) -> str:
    """A message without what differs from one occurrence to the next."""
    message = re.sub(r"(?<![\w/:])/[^\s:;]+", "PATH", message)
    message = re.sub(r"127\.0\.0\.1:\d+", "ADDRESS", message)
    return re.sub(r"\b(small|medium|large)\b(:latest)?", "MODEL", message)


def counting(model: str, start: int, tokens: int, *, stream: bool = True) -> dict[str, Any]:
    """A request that no model ends early."""
    prompt = "".join(f"{number}, " for number in range(start, start + 4))
    options = OPTIONS | {"num_predict": tokens}
    return {"model": model, "prompt": prompt, "raw": True, "stream": stream, "options": options}


async def request(
    http: httpx.AsyncClient,
    body: dict[str, Any],
    tally: Tally,
    on_chunk: Callable[[], None] = lambda: None,
) -> str:
    """Send one request, and say how it ended."""
    try:
        async with http.stream("POST", "/api/generate", json=body) as response:
            async for line in response.aiter_lines():
                chunk = json.loads(line)
                if chunk.get("error"):
                    return tally.fail(chunk["error"])
                if chunk.get("done"):
                    return ANSWERED
                on_chunk()
    except (httpx.TransportError, json.JSONDecodeError):
        pass
    return CUT_OFF


class Crowd:
    """Clients that each send one request after another, to a model picked at random."""

    def __init__(self, http: httpx.AsyncClient, models: Sequence[str], tokens: int) -> None:
        self.tally = Tally()
        self._http, self._models, self._tokens = http, models, tokens
        self._is_stopping = False
        self._clients: list[asyncio.Task[None]] = []

    def start(self, count: int, seed: int) -> None:
        dice = (random.Random(f"{seed}/{number}") for number in range(count))
        self._clients = [asyncio.create_task(self._client(die)) for die in dice]

    async def stop(self, patience: float) -> None:
        """Send no more. Once no request has ended for `patience` seconds, the rest have hung."""
        self._is_stopping = True
        hung = set(self._clients)
        while hung:
            finished, hung = await asyncio.wait(
                hung, timeout=patience, return_when=asyncio.FIRST_COMPLETED
            )
            await asyncio.gather(*finished)
            if not finished:
                break
        self.tally.outcomes[HUNG] += len(hung)
        for client in hung:
            client.cancel()
        await asyncio.gather(*hung, return_exceptions=True)

    async def _client(self, die: random.Random) -> None:
        while True:
            await asyncio.sleep(die.uniform(0, _LONGEST_PAUSE))
            if self._is_stopping:
                return
            outcome = await self._one(die)
            self.tally.outcomes[outcome] += 1

    async def _one(self, die: random.Random) -> str:
        tokens = die.randint(self._tokens // 2, self._tokens)
        model, start, stream = die.choice(self._models), die.randrange(90), die.random() < 0.75
        drops, when = die.random() < _DROP_SHARE, die.choice(("waiting", "reading"))
        body = counting(model, start, tokens, stream=stream)
        try:
            async with asyncio.timeout(0.5 if drops and when == "waiting" else None) as limit:

                def on_chunk() -> None:
                    if drops and not limit.expired():
                        limit.reschedule(0)

                return await request(self._http, body, self.tally, on_chunk)
        except TimeoutError:
            return DROPPED
