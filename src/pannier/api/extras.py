"""Routes that Ollama does not have: plan, tokenize, detokenize and rerank."""

import msgspec

from pannier.api.endpoint import Call, Reply
from pannier.api.fields import Count, ModelBody, TokenId, check_batch
from pannier.api.replies import Json, final_reply, json_reply
from pannier.core.errors import BadRequestError
from pannier.core.limits import IMAGINED_DEVICES
from pannier.core.plan import ImaginedMachine
from pannier.core.requests import RerankRequest


class PlanBody(ModelBody):
    devices: tuple[Count, ...] | None = None
    ram: Count | None = None
    remote: bool = False
    insecure: bool = False

    @property
    def machine(self) -> ImaginedMachine | None:
        if self.devices is None and self.ram is None:
            return None
        if len(self.devices or ()) > IMAGINED_DEVICES:
            raise BadRequestError(f"a plan can take at most {IMAGINED_DEVICES} devices")
        return ImaginedMachine(self.devices or (), self.ram)


class TokenizeBody(ModelBody, kw_only=True):
    content: str


class DetokenizeBody(ModelBody, kw_only=True):
    tokens: list[TokenId]


class Document(msgspec.Struct):
    text: str


class RerankBody(ModelBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Count = 0
    truncate: bool = True
    return_documents: bool = False


async def plan(call: Call) -> Reply:
    body = call.decode(PlanBody)
    planned = await call.service.plan(
        body.model, body.options, body.machine, insecure=body.insecure, remote=body.remote
    )
    return json_reply(planned)


async def tokenize(call: Call) -> Reply:
    body = call.decode(TokenizeBody)
    return json_reply({"tokens": await call.service.tokenize(body.model, body.content)})


async def detokenize(call: Call) -> Reply:
    body = call.decode(DetokenizeBody)
    return json_reply({"content": await call.service.detokenize(body.model, body.tokens)})


async def rerank(call: Call) -> Reply:
    body = call.decode(RerankBody)
    check_batch(body.documents)
    texts = tuple(item if isinstance(item, str) else item.text for item in body.documents)
    scores = await call.service.rerank(
        RerankRequest(
            model=body.model,
            options=body.options,
            keep_alive=body.keep_alive_seconds,
            query=body.query,
            documents=texts,
            truncate=body.truncate,
        )
    )
    results: list[Json] = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, (score,) in enumerate(scores.rows)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    usage = {"prompt_tokens": scores.prompt_tokens, "total_tokens": scores.prompt_tokens}
    reply = {"model": body.model, "results": results[: body.top_n or None], "usage": usage}
    return final_reply(reply, scores.warnings)
