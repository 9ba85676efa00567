"""The distinct kernels that a rank runs, and which of their calls to check next."""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pairing.probe.keys import Phase

_MOST_KERNELS = 4096
_SECONDS_OF_PYTHON = 3e-4
_MOST_REPEATS, _SECONDS_OF_REPEATS = 10, 3e-3


class KernelKey(NamedTuple):
    operator: Any
    dtype: object
    device: object
    sizes: tuple[tuple[int, ...], ...]
    """Of its first tensors, each as a power of two, so that shapes that change from step to step count as one."""


@dataclass
class KernelRecord:
    phase: Phase
    turns: int
    """How often it was chosen. One that is found late begins level with the rest."""
    calls: int = 1
    """In a step."""
    seconds: float = 0
    """Of one call."""
    check_seconds: float = _SECONDS_OF_PYTHON
    checks: int = 0
    entries: int = 1
    """An optimizer's kernel takes a list of parameters, and a check takes one of them."""

    @property
    def repeats(self) -> int:
        """Keeping a call takes longer than a small kernel does, so that is run several times for it.

        Not in its first turn, so that every kernel soon has a check.
        """
        affordable = int(_SECONDS_OF_REPEATS * self.entries / (self.seconds or 1))
        return min(max(affordable, 1), _MOST_REPEATS) if self.turns > 1 else 1


class KernelTable:
    def __init__(self, rng: random.Random) -> None:
        self.kernels: dict[KernelKey, KernelRecord] = {}
        self._rng = rng

    @property
    def costliest_check(self) -> float:
        return max((each.check_seconds for each in self.kernels.values()), default=0)

    def note(self, key: KernelKey, phase: Phase, calls: int = 1, seconds: float = 0) -> None:
        if record := self.kernels.get(key):
            record.calls = calls
        elif len(self.kernels) < _MOST_KERNELS:
            turns = min((each.turns for each in self.kernels.values()), default=0)
            self.kernels[key] = KernelRecord(phase, turns, calls, seconds, 2 * seconds + _SECONDS_OF_PYTHON)

    def keep_only(self, keys: Iterable[KernelKey]) -> None:
        self.kernels = {key: self.kernels[key] for key in keys if key in self.kernels}

    def plan(self, seconds: float, is_wanted: Callable[[KernelKey], bool]) -> dict[KernelKey, set[int]]:
        """For those that have had the fewest turns: which of the step's calls to check."""
        plan: dict[KernelKey, set[int]] = defaultdict(set)
        queue = [(each.turns, self._rng.random(), key) for key, each in self.kernels.items() if is_wanted(key)]
        heapq.heapify(queue)
        while queue and seconds > 0:
            turns, order, key = heapq.heappop(queue)
            record, chosen = self.kernels[key], plan[key]
            record.turns += not chosen  # Further calls only use up spare time, and must not cost it a later turn.
            seconds -= record.check_seconds
            chosen.add(self._rng.randrange(record.calls))
            if len(chosen) < record.calls and record.checks:  # Until then, its cost is only a guess.
                heapq.heappush(queue, (turns + 1, order, key))
        return dict(plan)
