"""Carrying out a create request."""

import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import msgspec

from pannier import chat
from pannier.core.create import CreateRequest
from pannier.core.errors import BadRequestError, NotFoundError
from pannier.core.events import Progress
from pannier.core.options import parse_options
from pannier.service.model import embedded_template, model_files
from pannier.store.change import Change
from pannier.store.contents import Contents, read_contents
from pannier.store.disk import in_thread
from pannier.store.draft import Draft
from pannier.store.manifest import Kind, parse_digest
from pannier.store.messages import encode_messages
from pannier.store.names import ModelName, parse_name
from pannier.store.progress import Report, warning
from pannier.store.weights import parse_quantization
from pannier.store.workshop import Workshop

_VERSION = re.compile(r"v?\d+(\.\d+){0,2}([-+][\w.+-]+)?", re.ASCII)
# Given a folder, the `ollama` command uploads these along with its GGUF files.
_NOT_WEIGHTS = (".json", ".model", ".txt", ".jinja")


async def create_model(
    change: Change,
    request: CreateRequest,
    report: Report,
    *,
    workshop: Workshop,
    pull: Callable[[ModelName], Awaitable[None]],
) -> None:
    name = parse_name(request.model)
    await in_thread(_check, request)
    files, adapters = (
        await _uploads(change, request.files),
        await _uploads(change, request.adapters),
    )
    if request.source:
        parent = await _parent(change, parse_name(request.source), pull)
        draft = await Draft.derived(change, report, workshop, parent)
    else:
        draft = Draft(change, report, workshop)
        await _add_weights(draft, files)
    if adapters:
        await _add_adapters(draft, adapters)
    if request.quantize:
        await draft.quantize(parse_quantization(request.quantize))
    await _apply(request, draft)
    if not request.source:
        await add_equivalent_template(draft)
    await draft.commit(name)


async def add_equivalent_template(draft: Draft) -> None:
    """Ollama 0.24 never runs a GGUF's Jinja template, so give it one that it does run."""
    jinja, bos, eos = embedded_template(draft.shards[0].header)
    if not jinja or draft.has_template:
        return
    if template := await in_thread(chat.equivalent_go_template, jinja, bos, eos):
        await draft.add(Kind.TEMPLATE, template.encode())


def _check(request: CreateRequest) -> None:
    if not request.source and not request.files:
        raise BadRequestError("neither 'from' nor 'files' was given; name a model or upload one")
    if request.source and request.files:
        raise BadRequestError("both 'from' and 'files' were given; keep one of them")
    if request.template:
        chat.check_go_template(request.template)
    if request.quantize:
        parse_quantization(request.quantize)
    if request.requires and not _VERSION.fullmatch(request.requires):
        raise BadRequestError(f"requires must be a version like 0.14.0, not {request.requires!r}")
    parse_options(request.parameters)


async def _uploads(change: Change, digests: Mapping[str, str]) -> dict[str, Path]:
    """The blob of each file. The names only label them, and never become paths."""
    files = {}
    for given, text in digests.items():
        name, digest = given.replace("\\", "/").removeprefix("./"), parse_digest(text)
        if {"", ".", ".."} & set(name.split("/")) or re.match(r"[A-Za-z]:/|.*\0", name):
            raise BadRequestError(f"invalid file name {given!r}: it must be a plain relative path")
        await change.hold(digest)
        if await in_thread(change.store.blobs.size, digest) is None:
            raise BadRequestError(f"{name} is not uploaded; POST it to /api/blobs/{digest} first")
        files[name] = change.store.blobs.path(digest)
    return files


async def _parent(
    change: Change, source: ModelName, pull: Callable[[ModelName], Awaitable[None]]
) -> Contents:
    try:
        entry = await change.borrow(source)
    except NotFoundError:
        await pull(source)
        entry = await change.borrow(source)
    parent = await in_thread(read_contents, change.store.blobs, entry)
    model_files(change.store.blobs, entry)
    return parent


async def _add_weights(draft: Draft, files: dict[str, Path]) -> None:
    if _is_safetensors(files):
        await draft.convert_model(files)
    else:
        await draft.add_blobs(_ggufs(files))
        draft.report(Progress("parsing GGUF"))


async def _add_adapters(draft: Draft, files: dict[str, Path]) -> None:
    if _is_safetensors(files):
        await draft.convert_adapter(files)
        return
    await draft.add_blobs(_ggufs(files))
    given = set(files.values())
    if not any(file.kind == Kind.ADAPTER and file.path in given for file in draft.weights):
        raise BadRequestError(f"{', '.join(files)} is not a LoRA adapter; name it after FROM")


async def _apply(request: CreateRequest, draft: Draft) -> None:
    texts = [(Kind.TEMPLATE, request.template), (Kind.SYSTEM, request.system)]
    for kind, text in texts + [(Kind.LICENSE, text) for text in request.license]:
        if text:
            await draft.add(kind, text.encode(errors="replace"))
    if request.messages:
        await draft.add(Kind.MESSAGES, encode_messages(request.messages))
    draft.parameters |= {k: v for k, v in request.parameters.items() if v is not None}
    if unknown := parse_options(request.parameters)[1]:
        draft.report(warning(f"stored, but without effect here: {', '.join(unknown)}"))
    named = {"renderer": request.renderer, "parser": request.parser, "requires": request.requires}
    draft.config = msgspec.structs.replace(draft.config, **{k: v for k, v in named.items() if v})
    if request.template and draft.config.renderer and not request.renderer:
        draft.report(warning(f"the inherited renderer {draft.config.renderer} overrides TEMPLATE"))


def _is_safetensors(files: dict[str, Path]) -> bool:
    return any(name.endswith(".safetensors") for name in files)


def _ggufs(files: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not name.endswith(_NOT_WEIGHTS)} or files
