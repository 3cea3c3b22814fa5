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
        self._waiting: deque[_Chore] = deque()

    @contextlib.asynccontextmanager
    async def room_for(self, station: Station, title: str, size: int) -> AsyncIterator[int]:
        """Holds `size` bytes until the block ends, and gives how many of them do not exist."""
        chore = _Chore(station, title, size)
        self._waiting.append(chore)
        self._table.notify()
        try:
            yield await chore.admitted
        finally:
            if chore in self._waiting:
                self._waiting.remove(chore)
            if station.set_aside.pop(chore, 0):
                self._table.vacated.add(station)
            self._table.notify()

    @property
    def has_next(self) -> bool:
        return self._next() is not None

    async def admit_next(self) -> None:
        """For the task that loads and evicts."""
        chore = self._next()
        assert chore
        try:
            missing = await self._make_room(chore)
        except Exception as error:
            if chore.is_waiting():
                chore.admitted.set_exception(error)
        else:
            if chore.is_waiting():
                chore.admitted.set_result(missing)

    def close(self) -> None:
        for chore in filter(_Chore.is_waiting, self._waiting):
            chore.admitted.set_exception(BusyError("the server is shutting down; try again later"))

    def _next(self) -> _Chore | None:
        """Beside a running chore, one goes ahead only if that costs no model its place."""
        for chore in filter(_Chore.is_waiting, self._waiting):
            if not chore.station.set_aside or self._free(chore.station) >= chore.size:
                return chore
        return None

    def _free(self, station: Station, leaving: list[Resident] | None = None) -> int:
        staying = [r.charge for r in self._table.at(station) if r not in (leaving or ())]
        return station.room.less(staying).host

    async def _make_room(self, chore: _Chore) -> int:
        station = chore.station
        await station.measure_host()
        residents = sorted(self._table.at(station), key=lambda r: (r.leases > 0, r.last_used))
        missing = max(0, chore.size - self._free(station, residents))
        victims: list[Resident] = []
        while not missing and self._free(station, victims) < chore.size:
            victims.append(residents.pop(0))
        if await self._loader.evict(victims, chore.title, chore.is_waiting) and chore.is_waiting():
            station.set_aside[chore] = chore.size
            await self._loader.share_caches(station)
            if missing:
                self._journal.record("warning", "", shortage(chore.title, chore.size, missing))
        return missing


def shortage(title: str, size: int, missing: int) -> str:
    return (
        f"{title} needs {format_size(size)} of memory, {format_size(missing)} more than is "
        "available; going on past the limit"
    )
