"""The events and the final object of /v1/responses."""

import itertools
import time
from collections.abc import Iterable, Iterator

from pannier.api.answers import logprob_entries
from pannier.api.blocks import Block, BlockWriter
from pannier.api.errors import openai_error
from pannier.api.replies import Json, named_event, new_id, present
from pannier.core.errors import PannierError
from pannier.core.events import Done, Logprob, Started

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "thinking": "reasoning_summary_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
# A call has no parts.
_PART_EVENTS = {"thinking": "reasoning_summary_part", "text": "content_part"}
_PART_INDEXES = {"thinking": {"summary_index": 0}, "text": {"content_index": 0}, "call": {}}


class ResponseWriter(BlockWriter):
    def __init__(self, echoed: Json) -> None:
        """`echoed` holds the fields of the request that a response repeats."""
        super().__init__()
        self._id = new_id("")
        self._echoed = echoed
        self._created_at = int(time.time())
        self._sequence = itertools.count()

    def framed(self, event: Json) -> bytes:
        numbered = {"type": f"response.{event['type']}", "sequence_number": next(self._sequence)}
        return named_event(event | numbered)

    def started(self, started: Started) -> Iterable[Json]:
        response = self._response("in_progress")
        return [{"type": name, "response": response} for name in ("created", "in_progress")]

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress", [])
        yield {"type": "output_item.added", "output_index": block.index, "item": item}
        if name := _PART_EVENTS.get(block.kind):
            yield self._event(block, f"{name}.added", part=_part(block))

    def grew(self, block: Block, text: str, logprobs: list[Logprob]) -> Iterator[Json]:
        scores = _scores(block, logprobs)
        yield self._event(block, f"{_TEXT_EVENTS[block.kind]}.delta", delta=text, **scores)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.call:
            final: Json = {"name": block.call.name, "arguments": block.text}
        else:
            final = {"text": block.text, **_scores(block, block.logprobs)}
        yield self._event(block, f"{_TEXT_EVENTS[block.kind]}.done", **final)
        if name := _PART_EVENTS.get(block.kind):
            yield self._event(block, f"{name}.done", part=_part(block))
        item = self._item(block, "completed", [_part(block)])
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def finished(self, done: Done) -> Iterator[Json]:
        response = self.whole(done) | present(warnings=done.warnings)
        yield {"type": response["status"], "response": response}

    def failed(self, error: PannierError) -> Json:
        cause = {"code": "server_error", "message": str(error)}
        # The `error` beside the response is what makes OpenAI's SDK raise.
        response = self._response("failed") | {"error": cause}
        return {"type": "failed", "response": response, **openai_error(error)}

    def whole(self, done: Done) -> Json:
        usage, was_cut = done.usage, done.reason == "length"
        return self._response("incomplete" if was_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if was_cut else None,
            "completed_at": None if was_cut else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block, "completed", [_part(block)]) for block in self.blocks],
            "usage": None,
            **self._echoed,
        }

    def _item(self, block: Block, status: str, parts: list[Json]) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {**item, "type": "function_call", **call}
        if block.kind == "thinking":
            return {**item, "type": "reasoning", "summary": parts}
        return {**item, "type": "message", "role": "assistant", "content": parts}

    def _event(self, block: Block, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": name, **place, **_PART_INDEXES[block.kind], **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "summary_text", "text": block.text}
    scores = _scores(block, block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], **scores}


def _scores(block: Block, logprobs: list[Logprob]) -> Json:
    return {"logprobs": logprob_entries(logprobs)} if block.kind == "text" else {}
