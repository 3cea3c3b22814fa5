"""Admitting a vision projector when the first image arrives, like any other load."""

from pannier.core import messages as m
from pannier.core.errors import RefusalError
from pannier.core.plan import HOST, Plan
from pannier.core.sizes import format_size
from pannier.memory import reports
from pannier.memory.placement import place_projector
from pannier.scheduler.journal import Journal
from pannier.scheduler.loader import ChoreInTheWayError, IsWanted, Loader
from pannier.scheduler.resident import Resident
from pannier.scheduler.table import Table


async def load_projector(
    resident: Resident, table: Table, loader: Loader, journal: Journal, is_wanted: IsWanted
) -> None:
    station, demand = resident.station, resident.demand
    question = m.MeasureProjector(
        await station.machine.stage(demand.files), resident.fit.shape.batch
    )
    size = await station.dry_runs.ask(question, m.ProjectorSize)
    room = await table.measure(station)
    staying = table.at(station)
    others = [r for r in staying if not r.demand.is_same_model(demand)]
    others.sort(key=lambda other: (other.leases > 0, other.last_used))
    victims: list[Resident] = []
    while True:
        left = room.less(r.charge for r in staying if r not in victims)
        device, charge = place_projector(left, size.encoder, size.scratch, list(resident.fit.uses))
        if left.holds(charge) or not others:
            break
        victims.append(others.pop(0))
    if not left.holds(charge) and demand.wish.options.placement != "force":
        later = station.room_after_chores.less(r.charge for r in staying if r not in victims)
        if later.holds(charge):
            raise ChoreInTheWayError(demand.name)
        error = _refusal(resident, charge[HOST], max(0, left.host))
        journal.record("refusal", demand.name, str(error))
        raise error
    if not await loader.evict(victims, demand, is_wanted):
        return
    resident.projector = charge
    try:
        await loader.share_caches(station)
        await resident.link.ask(m.LoadProjector(device), m.Ack)
    except BaseException:
        resident.projector = {}
        raise
    resident.has_projector = True
    journal.record(
        "load", demand.name, f"vision projector, {format_size(sum(charge.values()))} on {device}"
    )


def _refusal(resident: Resident, needed: int, available: int) -> RefusalError:
    fit = resident.fit
    devices = tuple(reports.device_plans(resident.placed, 0, {HOST: needed}))
    total = sum(device.total for device in devices)
    plan = Plan(
        resident.demand.name, False, total, fit.context_length, fit.shape.sequences, (), devices
    )
    return RefusalError(
        f"model requires more system memory for images ({format_size(needed)}) than is available "
        f"({format_size(available)}): load it with a lower num_ctx, or free some memory",
        plan,
    )
