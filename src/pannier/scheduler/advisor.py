"""Joining the pure planner to the machines as they are now."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pannier.core import messages as m
from pannier.core.errors import PannierError, RefusalError
from pannier.core.footprint import Facts
from pannier.core.plan import ImaginedMachine, Plan
from pannier.core.settings import Settings
from pannier.core.sizes import format_size
from pannier.memory import advice, reports
from pannier.memory.estimates import Estimated
from pannier.memory.gpus import DEVICE_RESERVE
from pannier.memory.host import host_reserve
from pannier.memory.placement import Decision, Placed, Site, Tenant, decide, share_saved_bytes
from pannier.memory.room import Fit, Room, Space, Wish
from pannier.scheduler.machines import binding
from pannier.scheduler.resident import Demand, Resident
from pannier.scheduler.stations import Stations
from pannier.scheduler.table import Table

# Bounds below what is reported free, by site and then by device.
Caps = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Advice:
    demand: Demand
    sites: Mapping[str, Site]
    decision: Decision
    victims: tuple[Resident, ...]

    @property
    def facts(self) -> Facts:
        return next(iter(self.sites.values())).costs.facts

    @property
    def is_refused(self) -> bool:
        return not self.decision.fits and self.demand.wish.options.placement != "force"

    def replan(self, wish: Wish, like: Fit | None) -> Decision:
        try:
            return decide(self.sites, wish, [], count=wish.options.replicas or 1, like=like)
        except PannierError:
            # llama.cpp rejects some options for some models, such as a quantized KV cache.
            worst = self.decision.worst
            return Decision((replace(worst, fit=replace(worst.fit, fits=False)),))


class Advisor:
    def __init__(self, settings: Settings, stations: Stations, table: Table) -> None:
        self._settings, self._stations, self._table = settings, stations, table

    async def advise(self, demand: Demand, caps: Caps) -> Advice:
        """Where the missing replicas would go, and who would have to leave."""
        sites, failure = {}, None
        for station in await self._stations.current():
            try:
                room = await self._table.measure(station)
                costs = await station.dry_runs.costs(await station.machine.stage(demand.files))
                sites[station.name] = Site(room.capped(caps.get(station.name, {})), costs)
            except PannierError as error:
                failure = error
        if failure and not sites:
            raise failure
        tenants = {self._tenant(r, demand): r for r in self._table.residents}
        siblings = sum(tenant.is_sibling for tenant in tenants)
        decision = await asyncio.to_thread(
            decide,
            sites,
            demand.wish,
            list(tenants),
            count=max(1, (demand.wish.options.replicas or 1) - siblings),
            most_tenants=self._settings.max_loaded_models,
        )
        return Advice(demand, sites, decision, tuple(tenants[t] for t in decision.victims))

    async def plan(self, demand: Demand, machine: ImaginedMachine | None, has_vision: bool) -> Plan:
        if machine:
            found = await self._imagine(demand, machine)
        else:
            found = await self.advise(replace(demand, is_plan=True), {})
        return await self.explain(found, has_vision, is_imagined=bool(machine))

    async def refusal(self, found: Advice) -> RefusalError:
        plan = await self.explain(found, has_vision=False, is_imagined=False)
        return RefusalError(reports.refusal(found.decision.worst, plan.suggestions), plan)

    async def explain(self, found: Advice, has_vision: bool, is_imagined: bool) -> Plan:
        decision, demand = found.decision, found.demand
        fit = decision.worst.fit
        arguments = (found.replan, demand.wish, fit, found.facts.trained_context)
        suggestions = await asyncio.to_thread(advice.suggestions, *arguments)
        largest = await asyncio.to_thread(advice.largest_context, *arguments)
        projector = await self._projector_bytes(demand, decision.worst) if has_vision else 0
        notes = [notice.message for notice in fit.notices] + self._notes(found, is_imagined)
        if projector:
            notes.append(f"the first image adds {format_size(projector)} for the vision projector")
        devices = []
        for placed in decision.replicas:
            spare = placed.room.less([placed.fit.charge]).host // len(decision.replicas)
            devices += reports.device_plans(placed, share_saved_bytes(spare, [placed.fit])[0])
        others = [r.demand.name for r in found.victims if not r.demand.is_same_model(demand)]
        return Plan(
            model=demand.name,
            fits=decision.fits,
            total=sum(device.total for device in devices),
            context_length=fit.context_length,
            num_parallel=fit.shape.sequences,
            evicts=tuple(dict.fromkeys(others)),
            devices=tuple(devices),
            suggestions=suggestions,
            notes=tuple(notes),
            max_context_length=largest,
            projector=projector,
        )

    def _tenant(self, resident: Resident, demand: Demand) -> Tenant:
        is_same = resident.demand.is_same_model(demand)
        # A plan describes a load from scratch, whatever is loaded of the same model.
        is_sibling = is_same and resident.is_open and resident.suits(demand) and not demand.is_plan
        return Tenant(
            site=resident.station.name,
            charge=resident.charge,
            is_busy=resident.leases > 0,
            last_used=resident.last_used,
            must_leave=not is_sibling and (is_same or not resident.link.is_alive),
            is_sibling=is_sibling,
        )

    async def _imagine(self, demand: Demand, machine: ImaginedMachine) -> Advice:
        station = (await self._stations.current())[0]
        here = await station.measure_host()
        costs = await station.dry_runs.costs(await station.machine.stage(demand.files))
        devices = tuple(
            Space(f"GPU{index}", max(0, size - DEVICE_RESERVE), size)
            for index, size in enumerate(machine.devices)
        )
        host = here.host
        if machine.ram is not None:
            host = machine.ram - host_reserve(machine.ram) - here.worker_bytes
        sites = {station.name: Site(Room(host, devices, here.worker_bytes), Estimated(costs))}
        count = demand.wish.options.replicas or 1
        decision = await asyncio.to_thread(decide, sites, demand.wish, [], count=count)
        return Advice(demand, sites, decision, ())

    async def _projector_bytes(self, demand: Demand, placed: Placed) -> int:
        station = self._stations.named(placed.site)
        question = m.MeasureProjector(
            await station.machine.stage(demand.files), placed.fit.shape.batch
        )
        # A projector that cannot be read fails the first image, not the text model's plan.
        with contextlib.suppress(PannierError):
            size = await station.dry_runs.ask(question, m.ProjectorSize)
            return size.encoder + size.scratch
        return 0

    def _notes(self, found: Advice, is_imagined: bool) -> list[str]:
        worst = found.decision.worst
        station, notes = self._stations.named(worst.site), []
        asked = found.demand.wish.options.num_ctx or 0
        if asked > worst.fit.context_length:
            notes.append(f"num_ctx is held to the model's trained {worst.fit.context_length}")
        if not worst.fit.exact:
            notes.append("estimated from the header and llama.cpp's log, not its exact breakdown")
        if is_imagined:
            estimated = (
                ": each GPU's graph is estimated from the CPU's" if worst.room.devices else ""
            )
            return [*notes, f"for an imagined machine{estimated}"]
        limit = binding(station.memory_limits)
        held_back = format_size(station.room.worker_bytes + worst.fit.least_cache)
        notes.append(
            f"host memory is bound by {limit.source}: {limit.detail}; {held_back} more is held "
            "back for a spare worker and grammars"
        )
        return [*notes, *station.warnings]
