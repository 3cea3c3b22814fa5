"""Watching loaded workers for memory beyond their plans."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from pannier.core.errors import PannierError
from pannier.core.plan import HOST
from pannier.core.sizes import MIB, format_size
from pannier.scheduler.journal import Journal
from pannier.scheduler.resident import Resident
from pannier.scheduler.table import Table

PATROL_SECONDS = 2.0
# A worker is replaced when it is this far beyond its plan, but no sooner than this after its load.
RECYCLE_SLACK = 16 * MIB
RECYCLE_AGE_SECONDS = 10.0


async def patrol(table: Table, journal: Journal, reload: Callable[[Resident], None]) -> None:
    while True:
        await asyncio.sleep(PATROL_SECONDS)
        for resident in [r for r in table.residents if r.is_open]:
            with contextlib.suppress(PannierError):
                if overgrowth := await _overgrowth(resident):
                    journal.record("recycle", resident.demand.name, f"{overgrowth}; replacing")
                    table.retire(resident, "outgrew its plan")
                    reload(resident)


async def _overgrowth(resident: Resident) -> str | None:
    """Charge it for any excess, and describe one that calls for a new worker."""
    counters = await resident.link.process.resident()
    held = counters.anonymous + counters.swapped + resident.fit.mapped
    allowed = resident.charge[HOST] - resident.excess + resident.saved_bytes
    resident.excess = max(0, held - allowed)
    is_old = time.monotonic() - resident.started >= RECYCLE_AGE_SECONDS
    if resident.excess > RECYCLE_SLACK and resident.served and resident.is_open and is_old:
        return f"holds {format_size(held)}, over its plan of {format_size(allowed)}"
    return None
