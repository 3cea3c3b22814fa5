"""A decision in words and in the plan's wire form."""

from collections.abc import Mapping, Sequence

from pannier.core.plan import HOST, DevicePlan, Suggestion
from pannier.core.sizes import format_size
from pannier.memory.placement import Placed
from pannier.memory.room import Fit, Room


def device_name(site: str, name: str) -> str:
    return f"{site}/{name}" if site else name


def device_plans(
    placed: Placed, saved_bytes: int, projector: Mapping[str, int] | None = None
) -> list[DevicePlan]:
    """A loaded projector counts as overhead."""
    fit, plans = placed.fit, []
    for name, use in fit.uses.items():
        extra = (projector or {}).get(name, 0)
        plans.append(
            DevicePlan(
                name=device_name(placed.site, name),
                layers=use.layers,
                weights=use.weights,
                kv=use.kv,
                compute=use.compute,
                overhead=use.overhead + extra,
                cache=fit.least_cache + saved_bytes if name == HOST else 0,
                total=use.total + extra,
                available=_available(placed.room, fit, name),
            )
        )
    return plans


def _available(room: Room, fit: Fit, name: str) -> int:
    """What `total` may reach on one device, with the rest of the fit where it is."""
    left = room.less([fit.charge])
    spare = left.host
    for space in left.devices:
        if space.name == name:
            spare = min(space.available, spare) if space.shares_host_memory else space.available
    return max(0, fit.uses[name].total + spare)


def summary(placed: Placed) -> str:
    """For the log: `361 MiB of 20.1 GiB on host (31 layers), context 4096, 8 parallel`."""
    places = [
        f"{format_size(d.total)} of {format_size(d.available)} on {d.name} ({d.layers} layers)"
        for d in device_plans(placed, 0)
    ]
    fit = placed.fit
    sizes = [f"context {fit.context_length}", f"{fit.shape.sequences} parallel"]
    return "; ".join([", ".join(places + sizes), *(notice.message for notice in fit.notices)])


def refusal(placed: Placed, suggestions: Sequence[Suggestion]) -> str:
    devices = device_plans(placed, 0)
    host, gpus = devices[0], devices[1:]
    remedy = "use a smaller quantization, free some memory, or set placement to force"
    if any(device.total > device.available for device in gpus) and host.total <= host.available:
        kind, needed = "GPU memory", sum(device.total for device in gpus)
        available = sum(max(0, space.available) for space in placed.room.devices)
        remedy = "use a smaller quantization"
    elif host.total <= host.available:
        kind, needed, available = "GPU memory", host.weights + host.kv + host.compute, 0
    else:
        shared = {space.name for space in placed.room.devices if space.shares_host_memory}
        needed = sum(use.total for name, use in placed.fit.uses.items() if name in {HOST, *shared})
        kind, available = "system memory", max(0, placed.room.host - placed.fit.least_cache)
    return (
        f"model requires more {kind} ({format_size(needed)}) than is available "
        f"({format_size(available)}): {suggestions[0].text if suggestions else remedy}"
    )
