"""Costs on devices that are not here to be measured."""

from dataclasses import dataclass

import msgspec

from pannier.core.footprint import Facts, Measurement, Shape, Split, apportion
from pannier.core.plan import HOST
from pannier.memory.room import Costs


@dataclass(frozen=True)
class Estimated:
    """Shares out the host's dry run, giving each device a graph as large as the host's."""

    on_host: Costs

    @property
    def facts(self) -> Facts:
        return self.on_host.facts

    def measure(self, shape: Shape, split: Split) -> Measurement:
        whole = self.on_host.measure(shape, Split(repack=split.repack))
        if not split.layers:
            return whole
        host = whole.devices[HOST]
        shares = apportion(self.facts, split, host.kv)
        devices = {n: msgspec.structs.replace(s, compute=host.compute) for n, s in shares.items()}
        return Measurement(devices, whole.outputs, whole.exact)
