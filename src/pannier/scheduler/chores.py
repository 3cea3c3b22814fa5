"""Setting host memory aside for work that is not a model: converting and quantizing."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from pannier.core.errors import BusyError
from pannier.core.sizes import format_size
from pannier.scheduler.journal import Journal
from pannier.scheduler.loader import Loader
from pannier.scheduler.resident import Resident
from pannier.scheduler.station import Station
from pannier.scheduler.table import Table


@dataclass(eq=False)
class _Chore:
    station: Station
    title: str
    size: int
    # Gives the bytes that are missing even with every model gone.
    admitted: "asyncio.Future[int]" = field(default_factory=asyncio.Future)

    def is_waiting(self) -> bool:
        return not self.admitted.done()


class Chores:
    def __init__(self, table: Table, loader: Loader, journal: Journal) -> None:
        self._table, self._loader, self._journal = table, loader, journal
        self._chores: deque[_Chore] = deque()

    @contextlib.asynccontextmanager
    async def room_for(self, station: Station, title: str, size: int) -> AsyncIterator[int]:
        """Holds `size` bytes until the block ends, and gives how many of them do not exist."""
        chore = _Chore(station, title, size)
        self._chores.append(chore)
        self._table.notify()
        try:
            yield await chore.admitted
        finally:
            self._chores.remove(chore)
            if station.set_aside.pop(chore, 0):
                self._table.vacated.add(station)
            self._table.notify()

    @property
    def has_next(self) -> bool:
        return self._next() is not None

    @property
    def are_running(self) -> bool:
        return any(chore.station.set_aside for chore in self._chores)

    async def admit_next(self) -> None:
        """For the task that loads and evicts."""
        chore = self._next()
        assert chore
        try:
            await chore.station.measure_host()
            if self._may_start(chore):
                await self._admit(chore)
        except Exception as error:
            if chore.is_waiting():
                chore.admitted.set_exception(error)

    def close(self) -> None:
        for chore in filter(_Chore.is_waiting, self._chores):
            chore.admitted.set_exception(BusyError("the server is shutting down; try again later"))

    def _next(self) -> _Chore | None:
        return next(filter(self._may_start, self._chores), None)

    def _may_start(self, chore: _Chore) -> bool:
        """Beside a running chore, one goes ahead only if that costs no model its place."""
        station = chore.station
        return chore.is_waiting() and (not station.set_aside or self._free(station) >= chore.size)

    def _free(self, station: Station, leaving: list[Resident] | None = None) -> int:
        staying = [r.charge for r in self._table.at(station) if r not in (leaving or ())]
        return station.room.less(staying).host

    def _victims(self, chore: _Chore) -> list[Resident]:
        """Everyone, less those that it fits beside: the busy and the recently used stay first."""
        victims = self._table.at(chore.station)
        for resident in sorted(victims, key=lambda r: (r.leases > 0, r.last_used), reverse=True):
            others = [victim for victim in victims if victim is not resident]
            if self._free(chore.station, others) >= chore.size:
                victims = others
        return victims

    async def _admit(self, chore: _Chore) -> None:
        station, victims = chore.station, self._victims(chore)
        missing = max(0, chore.size - self._free(station, victims))
        if await self._loader.evict(victims, chore.title, chore.is_waiting) and chore.is_waiting():
            station.set_aside[chore] = chore.size
            await self._loader.share_caches(station)
            if missing:
                self._journal.record("warning", "", shortage(chore.title, chore.size, missing))
            if chore.is_waiting():
                chore.admitted.set_result(missing)


def shortage(title: str, size: int, missing: int) -> str:
    return (
        f"{title} needs {format_size(size)} of memory, {format_size(missing)} more than is "
        "available; going on past the limit"
    )
