"""Dividing cores among busy models. Threads spin for each other, so too many of them is ruinous."""

import asyncio
import contextlib
from collections.abc import Sequence

from pannier.core.errors import PannierError
from pannier.core.messages import Ack, SetThreads
from pannier.core.plan import HOST
from pannier.scheduler.resident import Resident

# About what one step loses to spinning when another model starts on its cores.
HANDOVER_SECONDS = 1.0


def share(cores: int, residents: Sequence[Resident]) -> None:
    busy = [r for r in residents if r.leases]
    on_cpu = sum(bool(r.fit.uses[HOST].layers or r.fit.split.host_experts) for r in busy)
    for resident in busy:
        threads = resident.own_threads or max(1, cores // max(1, on_cpu))
        if threads != resident.threads:
            resident.owes_cores = threads < resident.threads
            resident.threads = threads
            resident.link.tell(SetThreads(threads))


async def until_handed_over(neighbours: Sequence[Resident]) -> None:
    """A worker changes its threads only between steps."""
    if owing := [r for r in neighbours if r.leases and r.owes_cores]:
        await asyncio.gather(*map(_confirm, owing))


async def _confirm(resident: Resident) -> None:
    with contextlib.suppress(TimeoutError, PannierError):
        async with asyncio.timeout(HANDOVER_SECONDS):
            await resident.link.ask(SetThreads(resident.threads), Ack)
    resident.owes_cores = False
