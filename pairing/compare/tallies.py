"""Counts of probes that were compared, that differed and that had no partner: in one step, and over a run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from pairing.compare.alignment import Pair
from pairing.compare.criterion import EXACT, Criterion
from pairing.compare.mismatch import Mismatch
from pairing.probe.keys import Phase, Probe, Role, kind_of, layer_of

Key = TypeVar("Key", bound=Hashable)


class Tally(NamedTuple):
    """Probes of one kind, counted. `layer` is given for the mismatches of lock-step only."""

    rank: int
    phase: Phase
    kind: str
    layer: int | None
    tensors: int
    elements: int
    severity: float | None = None


class Unmatched(NamedTuple):
    """Probes that one side alone has, and that are no mismatch. `site` is the first one's."""

    role: Role
    site: str
    tensors: int


@dataclass
class Total:
    tensors: int = 0
    elements: int = 0
    severity: float | None = None
    """The worst."""

    def add(self, tensors: int, elements: int, severity: float | None = None) -> None:
        self.tensors += tensors
        self.elements += elements
        if severity is not None:
            self.severity = max(severity, self.severity or 0)


def total_of(tallies: Iterable[Tally]) -> Total:
    total = Total()
    for tally in tallies:
        total.add(tally.tensors, tally.elements, tally.severity)
    return total


class Tallies:
    """One rank's counts, for some steps or a stage of one."""

    def __init__(self, rank: int, criterion: Criterion = EXACT, *, by_layer: bool = False) -> None:
        self.first: Mismatch | None = None
        self.unmatched: dict[Role, Unmatched] = {}
        self._rank, self._criterion, self._by_layer = rank, criterion, by_layer
        self._compared: dict[tuple[Phase, str, int | None], Total] = defaultdict(Total)
        self._mismatched: dict[tuple[Phase, str, int | None], Total] = defaultdict(Total)

    @property
    def compared(self) -> list[Tally]:
        return [Tally(self._rank, *group, **vars(total)) for group, total in self._compared.items()]

    @property
    def mismatched(self) -> list[Tally]:
        return [Tally(self._rank, *group, **vars(total)) for group, total in self._mismatched.items()]

    def count(self, pair: Pair, wrong_elements: int = 0, severity: float | None = None) -> None:
        key = pair.probe.key
        if pair.is_excused and (role := pair.only_on):
            so_far = self.unmatched.get(role, Unmatched(role, key.site, 0))
            self.unmatched[role] = so_far._replace(tensors=so_far.tensors + 1)
            return
        self._compared[key.phase, kind_of(key.site), None].add(1, pair.probe.elements)
        if not self._criterion.counts(pair):
            return
        layer = layer_of(key.site) if self._by_layer else None
        self._mismatched[key.phase, kind_of(key.site), layer].add(1, wrong_elements, severity)
        if self.is_earliest(pair):
            self.first = pair.mismatch()

    def count_equal(self, probes: list[Probe]) -> None:
        for key, _, elements, _, _, _ in probes:
            total = self._compared[key.phase, kind_of(key.site), None]
            total.tensors += 1
            total.elements += elements

    def is_earliest(self, pair: Pair) -> bool:
        """Whether a mismatch comes before all that have been counted."""
        first, position = self.first, (pair.probe.key.step, pair.ordinal)
        return not first or (position <= first.position and pair.mismatch().order < first.order)


class Totals:
    """Tallies summed over steps and layers. Most steps repeat the one before, and cost one comparison."""

    def __init__(self) -> None:
        self._sums: dict[Tally, Total] = {}
        self._latest: tuple[Tally, ...] = ()
        self._repeats = 0
        self._overall, self._of_latest = Total(), Total()

    def add(self, tallies: tuple[Tally, ...]) -> None:
        if tallies != self._latest:
            self._fold()
            self._latest, self._of_latest = tallies, total_of(tallies)
        self._repeats += 1
        self._overall.add(self._of_latest.tensors, self._of_latest.elements, self._of_latest.severity)

    def by(self, key: Callable[[Tally], Key]) -> dict[Key, Total]:
        """The totals, grouped by any of a tally's rank, phase and kind."""
        self._fold()
        groups: dict[Key, Total] = {}
        for group, total in self._sums.items():
            groups.setdefault(key(group), Total()).add(total.tensors, total.elements, total.severity)
        return groups

    def overall(self) -> Total:
        return replace(self._overall)

    def _fold(self) -> None:
        if self._repeats:
            for rank, phase, kind, _, tensors, elements, severity in self._latest:
                total = self._sums.setdefault(Tally(rank, phase, kind, None, 0, 0), Total())
                total.add(tensors * self._repeats, elements * self._repeats, severity)
        self._repeats = 0
