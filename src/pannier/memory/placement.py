"""Placing a model among those already loaded: where its replicas go, and who must leave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pannier.core.plan import HOST
from pannier.memory.overhead import wanted_saved_bytes
from pannier.memory.planner import Planner
from pannier.memory.room import Costs, Fit, Room, Wish


@dataclass(frozen=True)
class Site:
    """A machine that can run workers, as it would be with none."""

    room: Room
    costs: Costs


@dataclass(frozen=True, eq=False)
class Tenant:
    """A loaded worker. Saved prompts are not charged, as they give way before any model does."""

    site: str
    charge: Mapping[str, int]
    is_busy: bool = False
    last_used: float = 0
    # The same model with other options, or a worker already on its way out.
    must_leave: bool = False
    # Another replica of the model being placed.
    is_sibling: bool = False


@dataclass(frozen=True)
class Placed:
    site: str
    fit: Fit
    # What was there for it.
    room: Room


@dataclass(frozen=True)
class Decision:
    replicas: tuple[Placed, ...]
    victims: tuple[Tenant, ...] = ()

    @property
    def fits(self) -> bool:
        return all(placed.fit.fits for placed in self.replicas)

    @property
    def worst(self) -> Placed:
        return min(self.replicas, key=lambda placed: placed.fit.rank)


def decide(
    sites: Mapping[str, Site],
    wish: Wish,
    tenants: Sequence[Tenant],
    *,
    count: int = 1,
    most_tenants: int | None = None,
    like: Fit | None = None,
) -> Decision:
    """Evict as little as gives the model the placement it would have on an empty server."""
    siblings = [tenant for tenant in tenants if tenant.is_sibling]
    leaving = [tenant for tenant in tenants if tenant.must_leave]
    others = [tenant for tenant in tenants if not (tenant.is_sibling or tenant.must_leave)]
    others.sort(key=lambda tenant: (tenant.is_busy, tenant.last_used))
    ideal = _place(sites, wish, siblings, count, like)
    if not ideal.fits:
        is_forced = wish.options.placement == "force"
        return replace(ideal, victims=(*leaving, *others)) if is_forced else ideal

    decision, staying = ideal, siblings
    # Spare the busiest and most recently used first.
    for tenant in reversed(others):
        if most_tenants and len(staying) - len(siblings) + 1 >= most_tenants:
            break
        attempt = _place(sites, wish, [*staying, tenant], count, like=ideal.worst.fit)
        if attempt.worst.fit.rank >= ideal.worst.fit.rank:
            decision, staying = attempt, [*staying, tenant]
    return replace(decision, victims=(*leaving, *(t for t in others if t not in staying)))


def _place(
    sites: Mapping[str, Site], wish: Wish, tenants: Sequence[Tenant], count: int, like: Fit | None
) -> Decision:
    tenants, replicas = list(tenants), []
    for _ in range(count):
        choices = []
        for name, site in sites.items():
            here = [tenant for tenant in tenants if tenant.site == name]
            siblings = [tenant for tenant in here if tenant.is_sibling]
            room = site.room.less(tenant.charge for tenant in here)
            taken = {device for sibling in siblings for device in sibling.charge}
            fit = Planner(site.costs, wish, room, taken).best(like)
            choices.append(((fit.rank, -len(siblings), room.host), Placed(name, fit, room)))
        _, placed = max(choices, key=lambda choice: choice[0])
        replicas.append(placed)
        tenants.append(Tenant(placed.site, placed.fit.charge, is_sibling=True))
    return Decision(tuple(replicas))


def share_saved_bytes(spare: int, fits: Sequence[Fit]) -> list[int]:
    """Each worker's budget for saved prompts, out of half the host memory that no plan needs."""
    wanted = [wanted_saved_bytes(sum(use.kv for use in f.uses.values()), f.shape) for f in fits]
    scale = min(1, max(0, spare) / 2 / (sum(wanted) or 1))
    return [int(size * scale) for size in wanted]


def place_projector(
    room: Room, encoder: int, scratch: int, own_devices: Sequence[str]
) -> tuple[str, dict[str, int]]:
    """Beside the model on a local GPU with room for it; else on the host."""
    for space in room.devices:
        charge = {space.name: encoder, HOST: scratch}
        if space.name in own_devices and not space.is_remote and room.holds(charge):
            return space.name, charge
    return HOST, {HOST: encoder + scratch}
