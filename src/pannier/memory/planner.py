"""The pure planner: a model's costs, a machine's room and the options give a fit, with reasons."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import msgspec

from pannier.core.events import Notice
from pannier.core.footprint import Buffers, Shape, Split
from pannier.core.plan import HOST
from pannier.core.sizes import format_size
from pannier.memory.overhead import grammar_bytes, overhead
from pannier.memory.room import Costs, Fit, Room, Space, Use, Wish
from pannier.memory.shapes import context_lengths, shapes
from pannier.memory.splitting import Budgets, Layers

# Layers are dealt by estimate and then measured; each round corrects the devices that overflowed.
_CORRECTIONS = 6


@dataclass(frozen=True)
class Planner:
    costs: Costs
    wish: Wish
    room: Room
    # Devices that hold another replica, to use only if there are no others.
    avoid: Collection[str] = ()

    def best(self, like: Fit | None = None) -> Fit:
        """Shrink unset parallelism, then unset context, then spill; else the nearest miss.

        With `like`, do not look for anything worse than that fit.
        """
        facts = self.costs.facts
        lengths = context_lengths(facts, self.wish, self.room)
        tried = [length for length in lengths if not like or length >= like.context_length]
        for length in tried:
            for shape in shapes(facts, self.wish, length):
                if (whole := self._unspilled(length, shape)) and whole.fits:
                    return self._explained(whole, lengths[0])
        if like and like.is_all_on_devices:
            return replace(like, fits=False)
        length = lengths[-1]
        for shape in shapes(facts, self.wish, length)[-1 if facts.state_per_sequence else 0 :]:
            if (fit := self._spilled(length, shape)).fits:
                break
        if not fit.fits and self.wish.options.placement == "force":
            # Repacked weights are anonymous memory, which cannot be paged from the file.
            fit = self._measured(length, shape, msgspec.structs.replace(fit.split, repack=False))
        return self._explained(fit, lengths[0])

    @property
    def _spaces(self) -> list[Space]:
        """The devices to use, in order of preference."""
        options, spaces = self.wish.options, list(self.room.devices)
        if self.wish.is_for_cpu:
            return []
        main = spaces[options.main_gpu or 0 :][:1] if options.main_gpu is not None else []
        # An integrated GPU beside a discrete one only slows it down.
        spaces = [s for s in spaces if not s.shares_host_memory] or spaces
        spaces = [s for s in spaces if s.name not in self.avoid] or spaces
        return sorted(spaces, key=lambda s: (s not in main, s.is_remote, -s.available))

    @property
    def _wanted_layers(self) -> int:
        count = len(self.costs.facts.layers)
        return min(self.wish.options.num_gpu or count, count)

    def _unspilled(self, length: int, shape: Shape) -> Fit | None:
        if not self._spaces:
            return self._measured(length, shape, Split())

        def deal(layers: Layers, budgets: Budgets) -> Split | None:
            return layers.whole(budgets, self._wanted_layers, spread=self.wish.spread)

        return self._dealt(length, shape, deal)

    def _spilled(self, length: int, shape: Shape) -> Fit:
        options = self.wish.options
        if not self._spaces:
            return self._measured(length, shape, Split())
        if options.placement == "gpu" or options.num_gpu:
            return self._overflowing(length, shape)
        fit = self._dealt(length, shape, lambda layers, budgets: layers.most(budgets))
        return fit or self._measured(length, shape, Split())

    def _overflowing(self, length: int, shape: Shape) -> Fit:
        """The layers that were asked for, dealt in proportion, to show how far they miss."""
        layers = Layers(self.costs.facts, self._on_host(shape).kv)
        scale = sum(layers.facts.layers) + layers.kv
        most = max(1, *(space.available for space in self._spaces))
        budgets = {s.name: max(1, s.available) * scale // most for s in self._spaces}
        split = layers.whole(budgets, self._wanted_layers, spread=True)
        assert split
        return self._measured(length, shape, split)

    def _dealt(
        self, length: int, shape: Shape, deal: Callable[[Layers, Budgets], Split | None]
    ) -> Fit | None:
        base = self._on_host(shape)
        layers = Layers(self.costs.facts, base.kv)
        available = {space.name: space.available for space in self._spaces}
        budgets = {name: size - base.compute for name, size in available.items()}
        for attempt in range(_CORRECTIONS):
            if (split := deal(layers, budgets)) is None:
                return None
            fit = self._measured(length, shape, split)
            excess = {n: fit.uses[n].total - available[n] for n, _ in split.layers}
            if max(excess.values(), default=0) <= 0:
                return fit
            for name, size in excess.items():
                if size > 0:
                    budgets[name] = min(budgets[name], layers.bytes_on(name, split)) - (
                        size << attempt
                    )
        return None

    def _on_host(self, shape: Shape) -> Buffers:
        return self.costs.measure(shape, Split()).devices[HOST]

    def _measured(self, length: int, shape: Shape, split: Split) -> Fit:
        facts, options = self.costs.facts, self.wish.options
        measurement = self.costs.measure(shape, split)
        host = measurement.devices[HOST]
        # A mapping is read in whole, so beside copies on a device or repacked ones it counts twice.
        maps = facts.mappable and not (split.layers or host.repacked)
        maps = options.use_mmap if options.use_mmap is not None else maps or not split.repack
        local = {space.name for space in self.room.devices if not space.is_remote}
        extra = overhead(facts, shape, uses_local_gpu=any(n in local for n, _ in split.layers))
        if split.layers and not maps:
            # A tensor on its way to a device passes through the host, before the rest is allocated.
            extra += max(0, facts.largest_tensor - host.total)
        weights = facts.weights + host.repacked if maps else host.weights
        extra += self.room.worker_bytes + measurement.outputs
        uses = {
            HOST: Use(
                len(facts.layers) - split.device_layers, weights, host.kv, host.compute, extra
            )
        }
        for name, count in split.layers:
            buffers = measurement.devices.get(name, Buffers())
            uses[name] = Use(count, buffers.weights, buffers.kv, buffers.compute)
        mapped, least_cache = facts.weights * maps, grammar_bytes(facts, shape)
        fit = Fit(length, shape, split, uses, mapped, least_cache, measurement.exact, fits=False)
        is_allowed = options.placement != "gpu" or fit.is_all_on_devices
        return replace(fit, fits=is_allowed and self.room.holds(fit.charge))

    def _explained(self, fit: Fit, first_length: int) -> Fit:
        options, notices = self.wish.options, []
        if fit.context_length < first_length:
            text = f"num_ctx is {fit.context_length} instead of {first_length}, to fit in memory"
            notices.append(Notice("context_reduced", text))
        if self._spaces and not options.num_gpu and not fit.is_all_on_devices:
            notices.append(Notice("cpu_offload", _spill_text(fit)))
        elif self.room.lost_nodes and not (self.wish.is_for_cpu or fit.is_all_on_devices):
            text = f"layers run on the CPU, as {', '.join(self.room.lost_nodes)} did not answer"
            notices.append(Notice("cpu_offload", f"{text}; start `pannier node` there, and reload"))
        if options.placement == "force" and not fit.fits:
            text = (
                f"the model needs {format_size(fit.charge[HOST])} of host memory and "
                f"{format_size(max(0, self.room.host))} is available, so it is paged from disk"
            )
            notices.append(Notice("over_budget", text))
        return replace(fit, notices=tuple(notices))


def _spill_text(fit: Fit) -> str:
    on_host, experts = fit.uses[HOST].layers, len(fit.split.host_experts)
    parts = [f"{on_host} of {on_host + fit.split.device_layers} layers"] if on_host else []
    parts += [f"the experts of {experts} layers"] if experts else []
    return (
        f"{' and '.join(parts)} run on the CPU, which is slower; lower num_ctx, or set placement "
        "to gpu to get an error instead"
    )
