"""The one comparison: pairs each of a rank's probes with the other side's probe of the same key.

Order does not matter, so parameters may come in any order. Calls without gradients, and recomputations, are numbered
apart from the rest, so that one more of them on one side shifts nothing else.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import groupby, repeat, starmap
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from pairing.compare.mismatch import Mismatch
from pairing.probe.keys import CallKind, Phase, Probe, Role

_OF_TRAINING = (Phase.BACKWARD, Phase.GRADIENT, Phase.REDUCED, Phase.UPDATE)
_Name = tuple[int, Phase, str, CallKind]


class Pair(NamedTuple):
    """Two sides' probes of one key. One of them is None if that side has no such probe."""

    reference: Probe | None
    suspect: Probe | None
    ordinal: int
    is_excused: bool = False
    """One side alone has it, and that is no mismatch."""
    ratio: float = 0
    """In a diff: its error as a multiple of what rounding explains, where nothing else could explain it."""

    @property
    def probe(self) -> Probe:
        probe = self.suspect or self.reference
        assert probe
        return probe

    @property
    def only_on(self) -> Role | None:
        return Role.SUSPECT if not self.reference else Role.REFERENCE if not self.suspect else None

    @property
    def differs(self) -> bool:
        """A digest covers the shape and type too."""
        return self.reference.digest != self.suspect.digest if self.reference and self.suspect else not self.is_excused

    @property
    def is_desynchronized(self) -> bool:
        if not (self.reference and self.suspect):
            return True
        signatures = {self.reference.signature, self.suspect.signature} - {0}
        return self.reference.elements != self.suspect.elements or len(signatures) > 1

    def mismatch(self, **measured: Any) -> Mismatch:
        right, seen = self.reference, self.suspect
        knows_inputs = right and seen and right.context.inputs and seen.context.inputs
        return Mismatch(
            **self.probe.key._asdict(),
            ordinal=self.ordinal,
            reference_ordinal=right.ordinal if right and right.ordinal != self.ordinal else None,
            reference_digest=right.digest if right else 0,
            suspect_digest=seen.digest if seen else 0,
            desynchronized=self.is_desynchronized,
            only_on=self.only_on,
            is_received=self.probe.context.is_received,
            inputs_equal=right.context.inputs == seen.context.inputs if right and seen and knows_inputs else None,
            **measured,
        )


class Alignment:
    """Takes both sides' probes of a step, each side's in its own order, and keeps only those with no partner yet."""

    def __init__(self) -> None:
        self._trains = False
        self._begin()

    def add(self, role: Role, probe: Probe) -> Pair | None:
        key, call = probe.key, probe.context.call
        # A model's weights are probed once, at whichever kind of call comes first.
        name = key.micro_batch, key.phase, key.site, CallKind.TRAINING if key.phase is Phase.INIT else call
        number = self._counts[role][name] = self._counts[role].get(name, -1) + 1
        self._trains = self._trains or key.phase in _OF_TRAINING
        if role is Role.SUSPECT:
            self._end = probe.ordinal + 1
        if (partner := self._waiting[role.peer].pop((name, number), None)) is None:
            self._waiting[role][name, number] = probe
            self.num_required[role] += call is CallKind.TRAINING
            if role is Role.REFERENCE:
                self._unplaced.append(probe.ordinal)
            return None
        self.num_required[role.peer] -= partner.context.call is CallKind.TRAINING
        reference, suspect = (probe, partner) if role is Role.REFERENCE else (partner, probe)
        while self._unplaced and self._unplaced[0] <= reference.ordinal:
            self._places[self._unplaced.popleft()] = suspect.ordinal
        self._places.pop(reference.ordinal, None)
        return Pair(reference, suspect, suspect.ordinal)

    @property
    def is_level(self) -> bool:
        """No probe waits for a partner."""
        return not any(self._waiting.values())

    def pass_over(self, probes: list[Probe]) -> None:
        """In place of `add`, for the suspect's probes that were each the reference's next, while the two were level."""
        self._trains = self._trains or any(probe.key.phase in _OF_TRAINING for probe in probes)
        self._end = probes[-1].ordinal + 1

    def finish(self) -> list[Pair]:
        """The probes that found no partner. Only a script that trains may evaluate or recompute on one side alone."""

        def is_excused(probe: Probe) -> bool:
            return self._trains and probe.context.call is not CallKind.TRAINING

        references, suspects = (self._waiting[role].values() for role in Role)
        pairs = [Pair(each, None, self._places.get(each.ordinal, self._end), is_excused(each)) for each in references]
        pairs += [Pair(None, each, each.ordinal, is_excused(each)) for each in suspects]
        self._begin()
        return pairs

    def _begin(self) -> None:
        self.num_required = dict.fromkeys(Role, 0)
        """How many probes of training calls each side has that the other has not reached."""
        self._waiting: dict[Role, dict[tuple[_Name, int], Probe]] = {role: {} for role in Role}
        self._counts: dict[Role, dict[_Name, int]] = {role: {} for role in Role}
        # For the reference's waiting probes, by their own ordinals: where in the suspect's order they would have come.
        self._places: dict[int, int] = {}
        self._unplaced: deque[int] = deque()
        self._end = 0


def align(reference: Iterable[Probe], suspect: Iterable[Probe]) -> Iterator[Pair]:
    """One rank's two streams, step by step. They are read abreast, so a long step takes little memory."""
    alignment = Alignment()
    sides = (zip(repeat(role), probes) for role, probes in zip(Role, (reference, suspect), strict=True))
    abreast = merge(*sides, key=lambda entry: (entry[1].key.step, entry[1].ordinal))
    for _, of_step in groupby(abreast, key=lambda entry: entry[1].key.step):
        yield from filter(None, starmap(alignment.add, of_step))
        yield from alignment.finish()


def checksum_of(probes: Iterable[Probe]) -> int:
    """Of some probes' sites and digests, in any order. The checksums of parts add up, modulo 2⁶⁴."""
    return sum(xxh3_64_intdigest(probe.key.site.encode(), probe.digest) for probe in probes) % 2**64
