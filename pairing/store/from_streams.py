"""Turns stored streams of probes into the same events that a live run gives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from heapq import merge
from itertools import chain, groupby, islice, takewhile, tee
from operator import itemgetter
from typing import Any

from pairing.compare.alignment import align
from pairing.compare.mismatch import Mismatch, first_divergence
from pairing.compare.streams import StepEnd, Stream, StreamId
from pairing.compare.tallies import Tallies
from pairing.probe.keys import Call, Phase, Probe, Role
from pairing.store.events import Covered, Event, Finished, Joined, Step

Streams = Mapping[StreamId, Stream]


@dataclass(frozen=True)
class StreamMismatch:
    """The first of one stream."""

    process: int
    mismatch: Mismatch
    recomputed: bool = False
    """The run differs from itself: a checkpointed block was recomputed differently."""


@dataclass(frozen=True)
class StreamPair:
    reference: Streams
    suspect: Streams
    last_step: int | None = None
    """Later steps are left out."""
    step_offset: int = 0
    """The suspect resumed from the reference's state after this step."""
    is_cut_short: bool = False
    """The suspect failed, so it is no mismatch that it did not finish a step."""

    def first_mismatches(self) -> list[StreamMismatch]:
        found = []
        for identity in self._identities():
            endings = (streams[identity].ending for streams in (self.reference, self.suspect) if identity in streams)
            if block := next((each.unrepeated_block for each in endings if each and each.unrepeated_block), None):
                step, ordinal, site = block
                mismatch = Mismatch(step=step, ordinal=ordinal, rank=identity.rank, phase=Phase.BACKWARD, site=site)
                found += [StreamMismatch(identity.process, mismatch, recomputed=True)] * self._is_wanted(step)
            if first := next((tallies.first for _, tallies in self._tallies(identity) if tallies.first), None):
                found.append(StreamMismatch(identity.process, first))
        return found

    def first_divergence(self) -> list[StreamMismatch]:
        """One for each of its ranks. A rank's processes run one after another, so the first process decides."""
        found = self.first_mismatches()
        found = [each for each in found if each.process == found[0].process]
        first = first_divergence(each.mismatch for each in found)
        return [each for each in found if first and each.mismatch in first.mismatches]

    def events(self) -> Iterator[Event]:
        sides = {Role.REFERENCE: self.reference, Role.SUSPECT: self.suspect}
        for role, streams in sides.items():
            yield from joined_events(role, streams)
        yield from (each.mismatch for each in self.first_divergence())
        ends = _step_ends(Role.REFERENCE, self.reference), _step_ends(Role.SUSPECT, self.suspect, self.step_offset)
        after_resume = ((part for part in each if part[0] > self.step_offset or not self.step_offset) for each in ends)
        parts: Iterator[Any] = merge(*map(self._tallies, self._identities()), *after_resume, key=itemgetter(0))
        yield from _step_events(takewhile(lambda part: self._is_wanted(part[0]), parts), sides)
        yield coverage(self.suspect)
        steps = (end.step for streams in sides.values() for stream in streams.values() for end in stream.step_ends())
        if not self.is_cut_short and all(map(self._is_wanted, steps)):
            for role, streams in sides.items():
                yield from finished_events(role, streams)

    def _identities(self) -> list[StreamId]:
        return sorted(self.reference.keys() | self.suspect.keys())

    def _is_wanted(self, step: int) -> bool:
        return self.last_step is None or step <= self.last_step

    def _tallies(self, identity: StreamId) -> Iterator[tuple[int, Tallies]]:
        streams = self.reference.get(identity), self.suspect.get(identity)
        reference, suspect = (iter(stream or ()) for stream in streams)
        if not all(stream.knows_calls for stream in streams if stream):
            reference, suspect = map(_without_calls, reference), map(_without_calls, suspect)
        if self.step_offset:
            reference, suspect = _resumed(reference, suspect, self.step_offset)
        ends = streams[1].step_ends() if streams[1] and self.is_cut_short else ()
        last_whole = max((end.step + self.step_offset for end in ends if end.complete), default=-1)
        for step, pairs in groupby(align(reference, suspect), key=lambda pair: pair.probe.key.step):
            if not self._is_wanted(step):
                return
            tallies = Tallies(identity.rank)
            for pair in pairs:
                if pair.suspect or not self.is_cut_short or step <= last_whole:
                    tallies.count(pair)
            yield step, tallies


def _without_calls(probe: Probe) -> Probe:
    return probe._replace(context=probe.context._replace(call=Call.TRAINING))


def _resumed(reference: Iterator[Probe], suspect: Iterator[Probe], offset: int) -> tuple[Iterator[Probe], ...]:
    """The resumed run's initial weights are compared with the unbroken run's after step `offset`."""
    weights: dict[str, int] = {}
    for probe in reference:
        if probe.key.step > offset:
            reference = chain([probe], reference)
            break
        if probe.key.phase in (Phase.INIT, Phase.UPDATE) and not probe.key.occurrence:
            weights[probe.key.site] = probe.digest
    initial, shifted = tee(probe._replace(key=probe.key._replace(step=probe.key.step + offset)) for probe in suspect)
    loaded = list(takewhile(lambda probe: probe.key.step == offset, initial))
    return chain([probe._replace(digest=weights.get(probe.key.site, 0)) for probe in loaded], reference), shifted


def _step_ends(role: Role, streams: Streams, offset: int = 0) -> Iterator[tuple[int, tuple[Role, StepEnd]]]:
    ends = merge(*(stream.step_ends() for stream in streams.values()), key=lambda end: end.step)
    return ((end.step + offset, (role, end)) for end in ends)


def _step_events(parts: Iterable[tuple[int, Tallies | tuple[Role, StepEnd]]], roles: Iterable[Role]) -> Iterator[Step]:
    for step, of_step in groupby(parts, key=itemgetter(0)):
        listed = [part for _, part in of_step]
        ranks = [part for part in listed if isinstance(part, Tallies)]
        ends = [part for part in listed if not isinstance(part, Tallies)]
        losses: dict[Role, float] = defaultdict(float)
        for role, end in ends:
            if end.loss is not None:
                losses[role] += end.loss
        yield Step(
            step=step,
            complete={role for role, end in ends if end.complete} == set(roles),
            compared=tuple(tally for each in ranks for tally in each.compared),
            mismatched=tuple(tally for each in ranks for tally in each.mismatched),
            unmatched=tuple(tally for each in ranks for tally in each.unmatched.values()),
            losses=losses,
            seconds=max((end.seconds for _, end in ends), default=0),
        )


def recorded_events(streams: Streams) -> Iterator[Event]:
    """Of a run that is compared with no other."""
    yield from joined_events(Role.REFERENCE, streams)
    yield from _step_events(_step_ends(Role.REFERENCE, streams), [Role.REFERENCE])
    yield coverage(streams)
    yield from finished_events(Role.REFERENCE, streams)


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
        for probe in islice(stream, most_probes):
            sites[probe.key.phase].add(probe.key.site)
    return Covered(
        phases=tuple(phase for phase in Phase if phase in sites),
        modules=len(sites[Phase.FORWARD] - {"loss"}),
        parameters=len(sites[Phase.INIT] | sites[Phase.UPDATE]),
        notes=tuple(dict.fromkeys(note for each in streams.values() if each.ending for note in each.ending.notes)),
    )
