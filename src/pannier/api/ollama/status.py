"""The probes, and /api/ps."""

import time
from datetime import UTC, datetime, timedelta

import msgspec
from starlette.responses import PlainTextResponse

from pannier.api.endpoint import Call, Reply
from pannier.api.replies import Json, json_reply
from pannier.core.durations import LONGEST_SECONDS
from pannier.core.plan import LoadedModel
from pannier.core.version import OLLAMA_VERSION, VERSION


async def alive(call: Call) -> Reply:
    # Clients look for exactly these words.
    return PlainTextResponse("Ollama is running")


async def version(call: Call) -> Reply:
    return json_reply({"version": OLLAMA_VERSION, "pannier": VERSION})


async def cloud(call: Call) -> Reply:
    return json_reply({"cloud": {"disabled": True, "source": "config"}})


async def loaded(call: Call) -> Reply:
    return json_reply({"models": [_row(model) for model in await call.service.loaded()]})


def _row(model: LoadedModel) -> Json:
    # "Never" is written as the furthest time that a Go duration reaches.
    seconds_left = min(model.expires_at - time.time(), LONGEST_SECONDS)
    expires_at = datetime.now(UTC) + timedelta(seconds=seconds_left)
    return {**msgspec.structs.asdict(model), "model": model.name, "expires_at": expires_at}
