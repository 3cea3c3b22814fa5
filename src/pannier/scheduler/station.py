"""One machine as the scheduler sees it: its spare worker, its devices and its room."""

import asyncio
from collections.abc import Mapping, Sequence

from pannier.core import messages as m
from pannier.core.footprint import Device
from pannier.core.plan import Limit
from pannier.core.settings import Settings
from pannier.core.sizes import MIB
from pannier.memory.gpus import device_capacity, device_warnings
from pannier.memory.room import Room, Space
from pannier.scheduler.dry_runs import DryRuns
from pannier.scheduler.machines import Machine, binding
from pannier.scheduler.spare import Spare

# A fresh worker's size varies by some pages from one start to the next; plans should not.
_WORKER_ROUNDING = 4 * MIB


class Station:
    def __init__(self, machine: Machine, settings: Settings) -> None:
        self.machine, self.name = machine, machine.name
        self.spare = Spare(machine, settings.load_timeout)
        self._settings = settings
        self._opening = asyncio.Lock()
        self.engine = ""
        self.devices: Sequence[Device] = ()
        self.warnings: Sequence[str] = ()
        self.memory_limits: Sequence[Limit] = ()
        self.thread_limits: Sequence[Limit] = ()
        # As last measured, with no model loaded.
        self.room = Room(0)
        self.dry_runs: DryRuns

    @property
    def threads(self) -> int:
        return binding(self.thread_limits).value

    async def open(self) -> None:
        async with self._opening:
            if not self.engine:
                probed = await self._probe()
                self.thread_limits = await self.machine.thread_limits()
                worker_bytes = -(-probed.idle_bytes // _WORKER_ROUNDING) * _WORKER_ROUNDING
                self.room = Room(0, self._spaces({}), worker_bytes)
                self.dry_runs = DryRuns(
                    self.spare, self._settings.cache / "dry-runs", probed.engine
                )
                await self.measure_host()
                self.engine = probed.engine

    async def measure(self, allocated: Mapping[str, int]) -> Room:
        """The room as it is now. `allocated` is what loaded workers hold on each device."""
        if self.devices or self._settings.rpc:
            await self._probe()
            self.room = Room(self.room.host, self._spaces(allocated), self.room.worker_bytes)
        return await self.measure_host()

    async def measure_host(self) -> Room:
        self.memory_limits = await self.machine.memory_limits()
        # One worker's worth is set aside for the spare.
        host = binding(self.memory_limits).value - self.room.worker_bytes
        self.room = Room(max(0, host), self.room.devices, self.room.worker_bytes)
        return self.room

    async def _probe(self) -> m.Probed:
        # A node's devices are planned once, by the server's own machine.
        probed = await self.spare.ask(m.Probe(() if self.name else self._settings.rpc), m.Probed)
        self.devices = probed.devices
        own = [] if self.name else device_warnings(probed.devices, self._settings)
        self.warnings = [*probed.warnings, *own]
        return probed

    def _spaces(self, allocated: Mapping[str, int]) -> tuple[Space, ...]:
        return tuple(
            Space(
                name=device.name,
                available=device_capacity(device, allocated.get(device.name, 0), self._settings),
                total=min(
                    device.total, self._settings.device_limits.get(device.name, device.total)
                ),
                shares_host_memory=device.shares_host_memory,
                is_remote=device.is_remote,
            )
            for device in self.devices
        )
