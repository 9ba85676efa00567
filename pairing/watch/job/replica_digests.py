"""Digests a share of the weights that other ranks should hold too. The coordinator compares them."""

import random
import zlib
from array import array
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from pairing.compare.recorded_state import Item, entries
from pairing.probe.callers import users_line
from pairing.probe.digest import Digests
from pairing.probe.parts import digest_of_live
from pairing.probe.tensors import unobserved
from pairing.sampling.stopwatch import Reading, Stopwatch
from pairing.script.probes.names import Names
from pairing.script.probes.replicas import replica_groups
from pairing.script.probes.traffic import Traffic

_MOST_AT_ONCE = 256


class _Replica(NamedTuple):
    name: str
    weight: Tensor
    groups: list[tuple[int, int]]
    """Each as a checksum of its ranks, and their number."""


class ReplicaDigests:
    def __init__(self, names: Names, digests: Digests, stopwatch: Stopwatch, send: Callable[..., None]) -> None:
        self._names, self._digests, self._stopwatch, self._send = names, digests, stopwatch, send
        self.is_on = self.is_muted = False
        self._replicas: WeakKeyDictionary[Optimizer, list[_Replica]] = WeakKeyDictionary()
        self._traffic, self._how_many = Traffic(), 8
        self._collectives_before: int | None = None
        self._reading: Reading | None = None

    def begin(self) -> None:
        self.is_on, self._collectives_before = not self.is_muted, self._traffic.count()

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._replicas:
            self._replicas[optimizer] = self._find(optimizer)

    def take(self, step: int) -> None:
        """Just before an update, when the last one has reached every rank. Each rank begins at the same weight."""
        if not (replicas := [each for listed in self._replicas.values() for each in listed]):
            return
        start, stop = random.Random(step).randrange(len(replicas)), self._stopwatch.start(replicas[0].weight.device)
        chosen = (replicas[start:] + replicas[:start])[: self._how_many]
        with unobserved():
            taken = [digest_of_live(self._digests, [each.weight]) for each in chosen]
            self._digests.launch()
        facts = {"step": step, "source": users_line(), "excuse": self._excuse()}

        def send() -> None:
            rows = [(each.name, *group, int(x)) for each, x in zip(chosen, taken, strict=True) for group in each.groups]
            self._send("weights", digests=rows, **facts)

        self._digests.then(send)
        self._reading = stop()

    def finish(self, allowance: float) -> float:
        """Once the device has been waited for. Returns the seconds that it took."""
        seconds = self._reading() if self._reading else 0
        if seconds:
            self._how_many = min(max(int(self._how_many * min(allowance / seconds, 2)), 1), _MOST_AT_ONCE)
        self.is_on, self._reading = False, None
        return seconds

    def _excuse(self) -> str:
        """What the script was seen to do that lets replicas drift apart."""
        wrappers = (each for each in self._names.modules if isinstance(each, nn.parallel.DistributedDataParallel))
        if any(not getattr(each, "_lazy_init_ran", True) for each in wrappers):
            return "the script has never called its DistributedDataParallel wrapper, so no gradient is averaged"
        if self._collectives_before is not None and self._collectives_before == self._traffic.count():
            return "no collective ran in that step, so nothing keeps them equal"
        return ""

    def _find(self, optimizer: Optimizer) -> list[_Replica]:
        for module in self._names.modules:
            if not self._names.of(module):
                self._names.adopt(module)
        weights = self._names.of_parameters(optimizer)
        groups = entries(replica_groups(self._names, weights, is_isolated=False), Item.REPLICAS)
        shared = {name: [ranks for ranks in listed if ranks[1:]] for name, listed in groups.items()}
        return [
            _Replica(name, weight, [(zlib.crc32(array("q", ranks)), len(ranks)) for ranks in shared[name]])
            for name, weight in weights
            if shared.get(name)
        ]
