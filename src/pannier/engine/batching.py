"""Sharing one step's tokens among requests, from counts alone."""

from collections.abc import Sequence

# A request this close to its next token is streaming rather than reading its prompt.
STREAMING_TOKENS = 8


def share_step(pending: Sequence[int], batch: int, prefill_beside_streams: int) -> list[int]:
    """How many of its pending tokens each request computes. Requests come oldest first.

    Streams go first, and keep the step short while there are any. The oldest prompt gets half of
    what is left, so that it cannot starve; the rest goes to the shortest, which then start sooner.
    """
    shares = [0] * len(pending)
    left = batch

    def grant(index: int, most: int) -> None:
        nonlocal left
        extra = min(pending[index] - shares[index], most, left)
        shares[index] += extra
        left -= extra

    prompts = [index for index, count in enumerate(pending) if count > STREAMING_TOKENS]
    for index, count in enumerate(pending):
        if count <= STREAMING_TOKENS:
            grant(index, count)
    if left < batch:
        left = min(left, prefill_beside_streams)
    if prompts:
        grant(prompts[0], left // 2)
    for index in sorted(prompts, key=lambda index: pending[index]):
        grant(index, left)
    return shares
