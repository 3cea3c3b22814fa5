"""Leasing a worker for a model that may be deleted while the request waits."""

import contextlib
from collections.abc import AsyncIterator

from pannier.core.errors import NotFoundError, PannierError
from pannier.scheduler.resident import Demand, Resident
from pannier.scheduler.scheduler import Scheduler
from pannier.store.disk import in_thread


@contextlib.asynccontextmanager
async def lease(scheduler: Scheduler, demand: Demand, prompt: str = "") -> AsyncIterator[Resident]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            resident = await stack.enter_async_context(scheduler.lease(demand, prompt))
        except PannierError:
            if await in_thread(demand.files.exist):
                raise
            raise NotFoundError(
                f"model '{demand.name}' was deleted or replaced while this request waited for "
                "it; try again, or pull or create it first"
            ) from None
        yield resident
