"""Sums of tallies over a run."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from pairing.store.events import Tally

Key = TypeVar("Key", bound=Hashable)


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


class Totals:
    """Tallies summed over steps and layers. Most steps repeat the one before, and cost one comparison."""

    def __init__(self) -> None:
        self._sums: dict[Tally, Total] = {}
        self._latest: tuple[Tally, ...] = ()
        self._repeats = 0

    def add(self, tallies: tuple[Tally, ...]) -> None:
        if tallies != self._latest:
            self._fold()
            self._latest = tallies
        self._repeats += 1

    def by(self, key: Callable[[Tally], Key]) -> dict[Key, Total]:
        """The totals, grouped by any of a tally's rank, phase and kind."""
        self._fold()
        groups: dict[Key, Total] = {}
        for group, total in self._sums.items():
            groups.setdefault(key(group), Total()).add(total.tensors, total.elements, total.severity)
        return groups

    def overall(self) -> Total:
        return self.by(lambda _: None).get(None, Total())

    def _fold(self) -> None:
        for rank, phase, kind, _, tensors, elements, severity in self._latest if self._repeats else ():
            total = self._sums.setdefault(Tally(rank, phase, kind, None, 0, 0), Total())
            total.add(tensors * self._repeats, elements * self._repeats, severity)
        self._repeats = 0
