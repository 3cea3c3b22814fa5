"""Turning a request's text and images into tokens."""

import functools
import hashlib
import re
from typing import TYPE_CHECKING

from pannier.core.errors import BadRequestError
from pannier.core.events import Notice
from pannier.core.messages import Embed, Generate
from pannier.engine.transcript import Transcript
from pannier.native.model import Model
from pannier.native.vocabulary import Vocabulary
from pannier.worker.images import read_pixels

if TYPE_CHECKING:
    from pannier.native.projector import Projector

_IMAGE_MARK = re.compile(r"\[img-(\d{1,4})\]")
_LISTED_INPUTS = 5
# Set by our import of a cross-encoder: the document's tokens have embeddings of their own.
_SEGMENT_OFFSET = "{arch}.second_segment_offset"


def transcribe(
    request: Generate, vocabulary: Vocabulary, projector: "Projector | None"
) -> Transcript:
    if not request.images:
        return Transcript(vocabulary.tokenize(request.prompt, as_prompt=True))
    assert projector
    transcript, start, placed = Transcript(), 0, set[int]()
    for mark in _IMAGE_MARK.finditer(request.prompt):
        number = int(mark[1])
        # Any other mark is the user's own text.
        if number < len(request.images) and number not in placed:
            text = request.prompt[start : mark.start()]
            transcript.tokens.extend(vocabulary.tokenize(text, as_prompt=not placed))
            _add_image(transcript, request.images[number], number, projector)
            start = mark.end()
            placed.add(number)
    if len(placed) < len(request.images):
        raise BadRequestError("the template leaves out a message that has an image; check it")
    transcript.tokens.extend(vocabulary.tokenize(request.prompt[start:]))
    if transcript.tokens[-1] < 0:
        # Image cells give no logits to start a reply from.
        transcript.tokens.extend(vocabulary.tokenize("\n"))
    return transcript


def _add_image(transcript: Transcript, file: bytes, number: int, projector: "Projector") -> None:
    digest = hashlib.sha256(file).digest()
    for part in projector.layout(functools.partial(read_pixels, file, number)):
        if isinstance(part, list):
            transcript.tokens.extend(part)
        else:
            # A cut can move one tile to where another was cached, so each has its own identity.
            identity = hashlib.sha256(digest + part.index.to_bytes(4)).digest()
            transcript.add_image(identity, part.cells, part.positions, part)


def embedding_inputs(request: Embed, model: Model) -> tuple[list[list[int]], tuple[Notice, ...]]:
    """Each input between the model's own opening and closing tokens, cut at its end to fit."""
    vocabulary = model.vocabulary
    before, after = vocabulary.frame if request.query is None else _pair_frame(request, model)
    room = request.context_length - len(before) - len(after)
    offset = int(model.metadata(_SEGMENT_OFFSET) or 0) if request.query is not None else 0
    inputs, cut = [], []
    for index, item in enumerate(request.inputs):
        tokens = vocabulary.tokenize(item) if isinstance(item, str) else list(item)
        vocabulary.check(tokens if not isinstance(item, str) else ())
        if len(tokens) > room:
            if not request.truncate or room < 1:
                raise BadRequestError(
                    f"the input length exceeds the context length (input {index} has "
                    f"{len(before) + len(tokens) + len(after)} tokens, and "
                    f"{request.context_length} fit); shorten it or allow truncate"
                )
            cut.append(index)
        inputs.append(before + [token + offset for token in tokens[:room] + after])
    return inputs, _cut_notice(cut, request.context_length)


def _pair_frame(request: Embed, model: Model) -> tuple[list[int], list[int]]:
    """What stands before and after a document to be ranked."""
    vocabulary, query = model.vocabulary, request.query or ""
    if template := model.metadata("tokenizer.chat_template.rerank"):
        head, _, tail = template.partition("{document}")
        before, after = (vocabulary.tokenize(t.replace("{query}", query)) for t in (head, tail))
        return before, after
    opening, closing = vocabulary.frame
    return [*opening, *vocabulary.tokenize(query), *vocabulary.pair_separator], closing


def _cut_notice(cut: list[int], limit: int) -> tuple[Notice, ...]:
    if not cut:
        return ()
    listed = ", ".join(map(str, cut[:_LISTED_INPUTS]))
    more = f" and {len(cut) - _LISTED_INPUTS} more" if len(cut) > _LISTED_INPUTS else ""
    message = f"only the first {limit} tokens were read of input {listed}{more}; split long inputs"
    return (Notice("prompt_truncated", message),)
