"""The one replay: compute something again, a step or a whole launch, and compare it with its first attempt."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Self

from pairing.compare.alignment import Pair, align, checksum_of
from pairing.compare.mismatch import WHOLE_STAGE, Mismatch
from pairing.compare.tallies import Tallies
from pairing.probe.keys import Probe

Attempt = Mapping[int, Iterable[Probe]]
"""Each rank's probes. Those of a first attempt are read once for each replay."""


@dataclass
class Replay:
    first: Attempt
    step: int | None = None
    """The step of the mismatch that is being examined. With none, whole attempts are compared."""
    ordinals: Mapping[int, int] = field(default_factory=dict)
    """That mismatch's ordinal, by rank. Later probes are left out, since overwrites may have changed them.
    Ranks that are not listed are compared only up to the step before.
    """
    checksums: list[int] = field(init=False)
    """Of the value at that mismatch: the first attempt's, then each replay's. Any earlier difference changes it."""
    differences: list[list[Mismatch]] = field(default_factory=list)
    """For each replay, the first of each rank."""
    took_another_path: bool = False
    """Some replay made other calls than the first attempt, or made them in another order."""

    def __post_init__(self) -> None:
        probes = chain.from_iterable(map(self._up_to_the_step, self.first.values()))
        self.checksums = [checksum_of(filter(self._is_in_question, probes))]

    def run(
        self, compute: Callable[[], Attempt | None], times: int, until: Callable[[Self], bool] | None = None
    ) -> Self:
        """`compute` gives None if it could not be done."""
        while len(self.differences) < times and (again := compute()) is not None:
            self._compare(again)
            if until and until(self):
                break
        return self

    @property
    def is_flaky(self) -> bool:
        """It took another path, or gave its first result only now and then, as software does and a fault does not."""
        return self.took_another_path or (any(self.differences) and not all(self.differences))

    def _compare(self, again: Attempt) -> None:
        checksum, firsts = 0, []
        for rank in self.first:
            tallies = Tallies(rank)
            for pair in self._pairs(rank, again):
                if pair.differs or (pair.suspect and self._is_in_question(pair.suspect)):
                    checksum += checksum_of([pair.reference]) if pair.reference else 1
                tallies.count(pair)
                is_in_place = pair.reference and pair.reference.ordinal == pair.ordinal
                # A wrong value can change the shape in question, as when it sends a token to another expert.
                is_reshaped = pair.is_desynchronized and not (pair.suspect and self._is_in_question(pair.suspect))
                self.took_another_path |= is_reshaped or bool(pair.only_on) or not is_in_place
            if tallies.first:
                firsts.append(tallies.first)
        self.checksums.append(checksum % 2**64)
        self.differences.append(firsts)

    def _pairs(self, rank: int, again: Attempt) -> Iterator[Pair]:
        """Up to the mismatch, with the replay as the reference and the first attempt as the suspect."""
        for pair in align(self._up_to_the_step(again.get(rank, ())), self._up_to_the_step(self.first[rank])):
            if pair.probe.key.step != self.step or pair.ordinal <= self.ordinals.get(rank, -1):
                yield pair

    def _up_to_the_step(self, probes: Iterable[Probe]) -> Iterable[Probe]:
        return takewhile(lambda probe: self.step is None or probe.key.step <= self.step, probes)

    def _is_in_question(self, probe: Probe) -> bool:
        ordinal = self.ordinals.get(probe.key.rank, -1)
        return probe.key.step == self.step and (probe.ordinal == ordinal or ordinal >= WHOLE_STAGE)
