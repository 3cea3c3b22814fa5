"""The table of loaded workers: their leases, their expiry and their ends."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable

from pannier.core.plan import IncidentKind
from pannier.core.sizes import format_size
from pannier.memory.room import Room
from pannier.scheduler import cores
from pannier.scheduler.journal import Journal
from pannier.scheduler.resident import Demand, Resident
from pannier.scheduler.station import Station


class Table:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # A worker is here, and charged for, from before it allocates until after it has exited.
        self.residents: list[Resident] = []
        # Where a worker has left since caches were last shared out.
        self.vacated: set[Station] = set()
        self._changed = asyncio.Event()

    def at(self, station: Station) -> list[Resident]:
        return [resident for resident in self.residents if resident.station is station]

    async def measure(self, station: Station) -> Room:
        return await station.measure(lambda: self._allocated(station))

    def _allocated(self, station: Station) -> Counter[str]:
        return sum((Counter(resident.on_devices) for resident in self.at(station)), Counter())

    def open_for(self, demand: Demand) -> list[Resident]:
        return [r for r in self.residents if r.is_open and r.suits(demand)]

    def add(self, resident: Resident) -> None:
        self.residents.append(resident)
        resident.link.ended.add_done_callback(lambda _: self._remove(resident))

    def lease(self, resident: Resident, demand: Demand) -> None:
        resident.leases += 1
        if demand.keep_alive is not None:
            for replica in self._replicas(resident):
                replica.keep_alive = demand.keep_alive
        resident.own_threads = demand.wish.options.num_thread or resident.own_threads
        cores.share(resident.station.threads, self.at(resident.station))
        self.set_expiry(resident)

    def release(self, resident: Resident) -> None:
        resident.leases -= 1
        resident.served += 1
        resident.last_used = time.time()
        cores.share(resident.station.threads, self.at(resident.station))
        self.set_expiry(resident)
        self.notify()

    def set_expiry(self, resident: Resident) -> None:
        """Replicas stay and leave together, timed from the last request to any of them."""
        replicas = self._replicas(resident)
        is_idle = not any(replica.leases for replica in replicas)
        for replica in replicas:
            if replica.expiry:
                replica.expiry.cancel()
            replica.expires_at = time.time() + replica.keep_alive
            if replica.retiring and not replica.leases:
                self.stop_soon(replica, "unload", replica.retiring)
            elif is_idle and math.isfinite(replica.keep_alive):
                reason = f"idle for its keep_alive of {replica.keep_alive:g} s"
                replica.expiry = asyncio.get_running_loop().call_later(
                    replica.keep_alive, self.stop_soon, replica, "unload", reason
                )

    def retire(self, resident: Resident, reason: str) -> None:
        resident.retiring = reason
        self.set_expiry(resident)

    def stop_soon(self, resident: Resident, kind: IncidentKind, reason: str) -> None:
        if resident.link.is_alive:
            resident.retiring = reason
            freed = format_size(sum(resident.charge.values()))
            self._journal.record(kind, resident.demand.name, f"{reason}; frees {freed}")
            resident.link.kill("was unloaded")

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def until_gone(self, residents: Iterable[Resident]) -> None:
        leaving = set(residents)
        await self.until(lambda: leaving.isdisjoint(self.residents))

    def notify(self) -> None:
        self._changed.set()

    def _replicas(self, resident: Resident) -> list[Resident]:
        return [r for r in self.residents if r.is_ready and r.demand.is_same_model(resident.demand)]

    def _remove(self, resident: Resident) -> None:
        self.residents.remove(resident)
        self.vacated.add(resident.station)
        if resident.on_devices:
            resident.station.expect_release()
        if resident.expiry:
            resident.expiry.cancel()
        if not resident.link.was_dismissed:
            self._journal.record("death", resident.demand.name, str(resident.link.ended.result()))
        self.notify()
