"""Long operations report progress through a callback; clients read it as a stream."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable

from pannier.core.events import Progress

Report = Callable[[Progress], None]

# Twenty updates a second look smooth.
_PAUSE_SECONDS = 0.05


def warning(text: str) -> Progress:
    return Progress(f"warning: {text}")


async def stream(operation: Callable[[Report], Awaitable[None]]) -> AsyncGenerator[Progress, None]:
    """Run `operation` for as long as the stream is open, and end with "success" or its error.

    Only the newest figure of each step is kept, so a slow reader costs no memory and no speed.
    """
    unread: dict[tuple[str, str], Progress] = {}

    def report(progress: Progress) -> None:
        unread[progress.status, progress.digest] = progress

    task = asyncio.ensure_future(operation(report))
    # Marks the error as seen, for when the reader has left before it.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        while unread or not task.done():
            await asyncio.wait([task], timeout=_PAUSE_SECONDS)
            for step in list(unread):
                yield unread.pop(step)
        task.result()
        yield Progress("success")
    finally:
        task.cancel()
        await asyncio.wait([task])
