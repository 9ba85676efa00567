"""Compares two stored runs, probe by probe, into the same events that a live pair gives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from heapq import merge
from itertools import chain, groupby, islice, takewhile, zip_longest

from pairing.compare.streams import StepEnd, Stream, StreamId
from pairing.compare.tallies import Total
from pairing.probe.keys import Phase, Probe, ProbeKey, Role, kind_of
from pairing.store.events import Covered, Event, Finished, Joined, Mismatch, Step, Tally

Streams = Mapping[StreamId, Stream]
Entry = Probe | StepEnd


@dataclass(frozen=True)
class StreamDivergence:
    process: int
    mismatch: Mismatch
    recomputed: bool = False
    """The run differs from itself: a checkpointed block was recomputed differently."""

    @property
    def position(self) -> tuple[int, int, int]:
        return self.process, *self.mismatch.position


@dataclass
class _Part:
    """One stream's share of one step."""

    step: int
    rank: int
    compared: dict[tuple[Phase, str], Total] = field(default_factory=lambda: defaultdict(Total))
    mismatched: dict[tuple[Phase, str], Total] = field(default_factory=lambda: defaultdict(Total))
    first: Mismatch | None = None
    ends: dict[Role, StepEnd] = field(default_factory=dict)


def _step_of(entry: Entry) -> int:
    return entry.key.step if isinstance(entry, Probe) else entry.step


@dataclass(frozen=True)
class StreamPair:
    reference: Streams
    suspect: Streams
    last_step: int | None = None
    """Later steps are left out."""
    step_offset: int = 0
    """The suspect resumed from the reference's state after this step."""
    is_cut_short: bool = False
    """A run failed, so it is no mismatch that it has fewer probes."""

    def first_divergences(self) -> list[StreamDivergence]:
        """Each stream's first, earliest first."""
        found = []
        for identity in self._identities():
            if first := next((part.first for part in self._parts(identity) if part.first), None):
                found.append(StreamDivergence(identity.process, first))
            for stream in (self.reference.get(identity), self.suspect.get(identity)):
                if stream and stream.ending and stream.ending.unrepeated_block:
                    step, ordinal, site = stream.ending.unrepeated_block
                    mismatch = Mismatch(step=step, ordinal=ordinal, rank=identity.rank, phase=Phase.BACKWARD, site=site)
                    if self.last_step is None or step <= self.last_step:
                        found.append(StreamDivergence(identity.process, mismatch, recomputed=True))
                    break
        return sorted(found, key=lambda each: (each.position, not each.recomputed, each.mismatch.rank))

    def events(self) -> Iterator[Event]:
        sides = {Role.REFERENCE: self.reference, Role.SUSPECT: self.suspect}
        for role, streams in sides.items():
            yield from joined_events(role, streams)
        firsts = self.first_divergences()
        yield from {
            each.mismatch.rank: each.mismatch for each in firsts if each.position == firsts[0].position
        }.values()
        parts = merge(*map(self._parts, self._identities()), key=lambda part: part.step)
        for step, of_step in groupby(parts, key=lambda part: part.step):
            yield _step_event(step, list(of_step))
        yield coverage(self.suspect)
        last = self.last_step
        if not self.is_cut_short and (last is None or all(_ends_by(streams, last) for streams in sides.values())):
            for role, streams in sides.items():
                yield from finished_events(role, streams)

    def _identities(self) -> list[StreamId]:
        return sorted(self.reference.keys() | self.suspect.keys())

    def _parts(self, identity: StreamId) -> Iterator[_Part]:
        sides = self._entries(identity)
        steps = (groupby(entries, key=_step_of) for entries in sides)
        parted = False
        for ours, theirs in zip_longest(*steps, fillvalue=(None, ())):
            part = _Part(min(step for step, _ in (ours, theirs) if step is not None), identity.rank)
            probes = _probes(ours[1], part, Role.REFERENCE), _probes(theirs[1], part, Role.SUSPECT)
            for right, seen in zip_longest(*probes):
                if not parted and ((right and seen) or not self.is_cut_short):
                    parted = _compare(right, seen, part)
            yield part

    def _entries(self, identity: StreamId) -> tuple[Iterator[Entry], Iterator[Entry]]:
        reference: Iterator[Entry] = iter(self.reference.get(identity, ()))
        suspect: Iterator[Entry] = iter(self.suspect.get(identity, ()))
        if self.step_offset:
            reference, suspect = _resumed(reference, suspect, self.step_offset)

        def is_wanted(entry: Entry) -> bool:
            return self.last_step is None or _step_of(entry) <= self.last_step

        return takewhile(is_wanted, reference), takewhile(is_wanted, suspect)


def _resumed(reference: Iterator[Entry], suspect: Iterator[Entry], offset: int) -> tuple[Iterator[Entry], ...]:
    """Holds the resumed run's initial weights against the unbroken run's after step `offset`."""
    weights: dict[str, int] = {}
    for entry in reference:
        if isinstance(entry, StepEnd):
            if entry.step == offset:
                break
        elif entry.key.phase in (Phase.INIT, Phase.UPDATE) and not entry.key.occurrence:
            weights[entry.key.site] = entry.digest

    def shifted(entry: Entry) -> Entry:
        if isinstance(entry, StepEnd):
            return replace(entry, step=entry.step + offset)
        return entry._replace(key=entry.key._replace(step=entry.key.step + offset))

    initial = [shifted(entry) for entry in takewhile(lambda entry: isinstance(entry, Probe), suspect)]
    expected = [each._replace(digest=weights.get(each.key.site, 0)) for each in initial if isinstance(each, Probe)]
    return chain(expected, reference), chain(initial, map(shifted, suspect))


def _probes(entries: Iterable[Entry], part: _Part, role: Role) -> Iterator[Probe]:
    for entry in entries:
        if isinstance(entry, Probe):
            yield entry
        else:
            part.ends[role] = entry


def _compare(right: Probe | None, seen: Probe | None, part: _Part) -> bool:
    """Counts one pair of probes, and says whether the streams have parted there."""
    probe = seen or right
    assert probe
    key: ProbeKey = probe.key
    part.compared[key.phase, kind_of(key.site)].add(1, probe.elements)
    parted = not (right and seen and (right.place, right.key.step) == (seen.place, seen.key.step))
    if not parted and right and seen and right.digest == seen.digest:
        return False
    part.mismatched[key.phase, kind_of(key.site)].add(1, 0)
    part.first = part.first or Mismatch(
        **key._asdict(),
        ordinal=probe.ordinal,
        reference_digest=right.digest if right else 0,
        suspect_digest=seen.digest if seen else 0,
        parted=parted,
        inputs_equal=right.inputs == seen.inputs if right and seen and right.inputs and seen.inputs else None,
    )
    return parted


def _step_event(step: int, parts: list[_Part]) -> Step:
    def tallies(name: str) -> tuple[Tally, ...]:
        return tuple(
            Tally(part.rank, phase, kind, None, total.tensors, total.elements)
            for part in parts
            for (phase, kind), total in getattr(part, name).items()
        )

    losses: dict[Role, float] = defaultdict(float)
    ends = [(role, end) for part in parts for role, end in part.ends.items()]
    for role, end in ends:
        if end.loss is not None:
            losses[role] += end.loss
    return Step(
        step=step,
        complete={role for role, end in ends if end.complete} == set(Role),
        compared=tallies("compared"),
        mismatched=tallies("mismatched"),
        losses=losses,
        seconds=max((end.seconds for _, end in ends), default=0),
    )


def _ends_by(streams: Streams, last_step: int) -> bool:
    return all(_step_of(entry) <= last_step for stream in streams.values() for entry in stream)


def joined_events(role: Role, streams: Streams) -> Iterator[Joined]:
    num_ranks = len({identity.rank for identity in streams})
    for identity, stream in streams.items():
        yield Joined.model_validate(stream.header | {"role": role, "rank": identity.rank, "num_ranks": num_ranks})


def finished_events(role: Role, streams: Streams) -> Iterator[Finished]:
    endings = [stream.ending for stream in streams.values()]
    if endings and all(endings):
        yield Finished.of_ranks(role, [ending.final_digest for ending in endings if ending])


def coverage(streams: Streams, most_probes: int | None = None) -> Covered:
    sites: dict[Phase, set[str]] = defaultdict(set)
    for stream in streams.values():
        for probe in islice(stream.probes(), most_probes):
            sites[probe.key.phase].add(probe.key.site)
    return Covered(
        phases=tuple(phase for phase in Phase if phase in sites),
        modules=len(sites[Phase.FORWARD] - {"loss"}),
        parameters=len(sites[Phase.INIT] | sites[Phase.UPDATE]),
        notes=tuple(dict.fromkeys(note for each in streams.values() if each.ending for note in each.ending.notes)),
    )
