"""From a request and its stored model to what must be loaded."""

from pannier.core.errors import BadRequestError
from pannier.core.events import Notice
from pannier.core.options import Options, parse_options
from pannier.core.requests import ModelRequest
from pannier.core.settings import Settings
from pannier.memory.room import Wish
from pannier.scheduler.resident import Demand, Resident
from pannier.service.model import Model

_NAMED_OPTIONS = 10


def wish_for(options: Options, settings: Settings, *, embedding: bool) -> Wish:
    from_settings = Options(
        num_ctx=settings.context_length,
        num_parallel=settings.num_parallel,
        kv_cache_type=settings.kv_cache_type,
        placement=settings.placement,
    )
    merged = options.for_loading().over(from_settings.for_loading())
    return Wish(merged, embedding, settings.flash_attention, settings.sched_spread)


def demand_for(
    request: ModelRequest,
    model: Model,
    settings: Settings,
    *,
    embedding: bool = False,
    ignored: tuple[str, ...] = (),
) -> tuple[Demand, tuple[Notice, ...]]:
    """The request's options over the model's, over the server's; and any that mean nothing."""
    options, unknown = parse_options(request.options)
    embedding = embedding or "completion" not in model.capabilities
    wish = wish_for(options.over(model.options), settings, embedding=embedding)
    demand = Demand(model.name, model.files, wish, model.digest, model.details, request.keep_alive)
    names = ", ".join(name[:40] for name in [*ignored, *unknown][:_NAMED_OPTIONS])
    return demand, (Notice("option_ignored", f"ignored: {names}"),) if names else ()


def load_notices(demand: Demand, resident: Resident) -> tuple[Notice, ...]:
    """What a client should know of how its model is loaded."""
    asked, given = demand.wish.options.num_ctx, resident.context_for(demand)
    # A reduced default is no news to a request that set its own size.
    notices = tuple(n for n in resident.fit.notices if not (asked and n.code == "context_reduced"))
    if asked and asked > given and not demand.wish.embedding:
        text = f"num_ctx is {given} instead of {asked}, as the model was trained on no more"
        notices += (Notice("context_reduced", text),)
    if _inherits_cpu(demand, resident):
        text = "layers run on the CPU, as an earlier request asked; unload the model to use the GPU"
        notices += (Notice("cpu_offload", text),)
    return notices + demand.wish.ignored_in(resident.placed.room)


def _inherits_cpu(demand: Demand, resident: Resident) -> bool:
    """Whether another request's choice keeps layers off a GPU, which the plan calls no spill."""
    asked, own = demand.wish, resident.demand.wish
    is_chosen = own.is_for_cpu or own.options.num_gpu is not None
    is_shared = asked.is_for_cpu or asked.options.num_gpu is not None
    is_slower = bool(resident.placed.room.devices) and not resident.fit.is_all_on_devices
    return is_chosen and is_slower and not is_shared


def require(model: Model, asked_as: str, capability: str, action: str = "") -> None:
    """Clients match on this phrase, and retry without the feature."""
    if capability not in model.capabilities:
        offered = ", ".join(sorted(model.capabilities))
        raise BadRequestError(
            f"{asked_as} does not support {action or capability}; it supports {offered}"
        )
