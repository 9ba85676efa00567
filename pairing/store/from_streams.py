"""Turns stored streams of probes into the same events that a live run gives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import merge
from itertools import groupby, islice, takewhile, zip_longest
from operator import itemgetter
from typing import Any

from pairing.compare.alignment import align
from pairing.compare.mismatch import WHOLE_STAGE, Mismatch, first_divergence
from pairing.compare.overlap import beside_compiled_code, passes_before_resume, resumed
from pairing.compare.saved import unequal_saves
from pairing.compare.streams import COPY, StepEnd, Stream, StreamId
from pairing.compare.tallies import Tallies
from pairing.probe.keys import CallKind, Phase, Probe, Role
from pairing.record import Event
from pairing.store.diagnoses import BackwardPasses, Covered
from pairing.store.events import Finished, Step
from pairing.store.handshake import Joined

Streams = Mapping[StreamId, Stream]
_AFTER_ALL_PROBES = WHOLE_STAGE - 1
_MOST_PASS_LOSSES = 100_000


@dataclass(frozen=True)
class StreamMismatch:
    """The first of one stream."""

    process: int
    mismatch: Mismatch
    recomputed: bool = False
    """The run differs from itself: a checkpointed block was recomputed differently."""
    source: str | None = None
    """The line that saved it."""
    together: tuple[Mismatch, ...] = ()
    """If it is the first divergence: those of all ranks that differ there."""

    @property
    def on_each_rank(self) -> tuple[Mismatch, ...]:
        return self.together or (self.mismatch,)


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

    files: Mapping[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """Those that must be the same, with each side's digest if it wrote one."""
    compares_saves: bool = True

    def output_mismatches(self) -> list[StreamMismatch]:
        """In the tensors that were saved, and then in those files."""
        after_the_end, found = self.step_offset + last_finished_step(self.suspect) + 1, []

        def add(identity: StreamId, site: str, step: int | None, source: str | None = None) -> None:
            mismatch = saved_mismatch(after_the_end if step is None else step, identity.rank, site)
            found.append(StreamMismatch(identity.process, mismatch, source=source))

        if self.compares_saves:
            for identity in sorted(self.reference.keys() & self.suspect.keys()):
                ours, theirs = self.reference[identity].saves(), self.suspect[identity].saves()
                for save, name in unequal_saves(ours, theirs, self.step_offset):
                    add(identity, f"{name} in {save.file}", save.step, save.source)
        for name, (our_digest, their_digest) in self.files.items():
            if our_digest != their_digest and not self.is_cut_short:
                add(min(self.suspect, default=StreamId(0, 0)), name, None)
        return [each for each in found if self._is_wanted(each.mismatch.step)]

    def first_mismatches(self) -> list[StreamMismatch]:
        found = []
        for identity in self._identities():
            endings = (streams[identity].ending for streams in (self.reference, self.suspect) if identity in streams)
            if block := next((each.unrepeated_block for each in endings if each and each.unrepeated_block), None):
                step, ordinal, site = block
                mismatch = Mismatch(step=step, ordinal=ordinal, rank=identity.rank, phase=Phase.BACKWARD, site=site)
                if self._is_wanted(step):
                    found.append(StreamMismatch(identity.process, mismatch, recomputed=True))
            if first := next((tallies.first for _, tallies in self._tallies(identity) if tallies.first), None):
                found.append(StreamMismatch(identity.process, first))
        return found

    def first_divergence(self) -> list[StreamMismatch]:
        """One for each of its ranks. A rank's processes run one after another, so the first process decides."""
        found = self.first_mismatches() or self.output_mismatches()
        found = [each for each in found if each.process == found[0].process]
        first = first_divergence(each.mismatch for each in found)
        together = first.mismatches if first else ()
        return [replace(each, together=together) for each in found if each.mismatch in together]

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
        for role, streams in sides.items():
            yield from backward_passes(role, streams)
        steps = (end.step for streams in sides.values() for stream in streams.values() for end in stream.step_ends())
        if not self.is_cut_short and all(map(self._is_wanted, steps)):
            for role, streams in sides.items():
                yield from finished_events(role, streams)

    def _identities(self) -> list[StreamId]:
        return sorted(self.reference.keys() | self.suspect.keys())

    def _is_wanted(self, step: int) -> bool:
        return self.last_step is None or step <= self.last_step

    def passes_skipped(self, identity: StreamId) -> int:
        """Of the first step after the offset."""
        if not (self.step_offset and identity in self.reference and identity in self.suspect):
            return 0
        return passes_before_resume(self.reference[identity], self.suspect[identity], self.step_offset)

    def _probes(self, identity: StreamId) -> tuple[Iterator[Probe], Iterator[Probe]]:
        streams = self.reference.get(identity), self.suspect.get(identity)
        reference, suspect = (iter(stream or ()) for stream in streams)
        if not all(stream.knows_calls for stream in streams if stream):
            reference, suspect = map(_without_calls, reference), map(_without_calls, suspect)
        if self.step_offset:
            reference, suspect = resumed(reference, streams[1] or (), self.step_offset, self.passes_skipped(identity))
            suspect = suspect if streams[0] and streams[0].knows_calls else map(_without_calls, suspect)
        return reference, suspect

    def _tallies(self, identity: StreamId) -> Iterator[tuple[int, Tallies]]:
        streams = self.reference.get(identity), self.suspect.get(identity)
        reference, suspect = self._probes(identity)
        if all(each and each.ending for each in streams) and any(each and each.is_compiled for each in streams):
            ours_again, theirs_again = self._probes(identity)
            reference, suspect = (
                beside_compiled_code(reference, theirs_again),
                beside_compiled_code(suspect, ours_again),
            )
        ends = streams[1].step_ends() if streams[1] and self.is_cut_short else ()
        last_whole = max((end.step + self.step_offset for end in ends if end.complete), default=-1)
        for step, pairs in groupby(align(reference, suspect), key=lambda pair: pair.probe.key.step):
            if not self._is_wanted(step):
                return
            tallies = Tallies(identity.rank)
            for pair in pairs:
                if self.step_offset and pair.only_on and pair.probe.key.site.endswith(COPY):
                    continue  # It is probed only once it has been seen to change.
                if pair.suspect or not self.is_cut_short or step <= last_whole:
                    tallies.count(pair)
            yield step, tallies


def saved_mismatch(step: int, rank: int, site: str) -> Mismatch:
    return Mismatch(step=step, ordinal=_AFTER_ALL_PROBES, rank=rank, phase=Phase.UPDATE, site=site, is_saved=True)


def _without_calls(probe: Probe) -> Probe:
    return probe._replace(context=probe.context._replace(call=CallKind.TRAINING))


def _step_ends(role: Role, streams: Streams, offset: int = 0) -> Iterator[tuple[int, tuple[Role, StepEnd]]]:
    ends = merge(*(stream.step_ends() for stream in streams.values()), key=lambda end: end.step)
    return ((end.step + offset, (role, end)) for end in ends)


def total_loss(shares: Sequence[float | None]) -> float | None:
    """Each rank has divided its own by the number of ranks. In a pipeline, only the last stage has one."""
    known = [each for each in shares if each is not None]
    return sum(known) * (len(shares) / len(known)) if known else None


def _step_events(parts: Iterable[tuple[int, Tallies | tuple[Role, StepEnd]]], roles: Iterable[Role]) -> Iterator[Step]:
    for step, of_step in groupby(parts, key=itemgetter(0)):
        listed = [part for _, part in of_step]
        ranks = [part for part in listed if isinstance(part, Tallies)]
        ends = [part for part in listed if not isinstance(part, Tallies)]
        shares = {role: [end.loss for each, end in ends if each is role] for role in roles}
        losses = {role: loss for role in roles if (loss := total_loss(shares[role])) is not None}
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
    yield from backward_passes(Role.REFERENCE, streams)
    yield from finished_events(Role.REFERENCE, streams)


def joined_events(role: Role, streams: Streams) -> Iterator[Joined]:
    num_ranks = len({identity.rank for identity in streams})
    for identity, stream in streams.items():
        yield Joined.model_validate(stream.header | {"role": role, "rank": identity.rank, "num_ranks": num_ranks})


def finished_events(role: Role, streams: Streams) -> Iterator[Finished]:
    digests = [stream.ending.final_digest if stream.ending else None for stream in streams.values()]
    if digests and None not in digests:
        yield Finished.of_ranks(role, [each or 0 for each in digests])


def last_finished_step(streams: Streams) -> int:
    return max((stream.last_finished_step() for stream in streams.values()), default=0)


def first_processes(streams: Streams) -> dict[int, Stream]:
    return {identity.rank: stream for identity, stream in reversed(list(streams.items()))}


def backward_passes(role: Role, streams: Streams) -> Iterator[BackwardPasses]:
    """Each loss is the mean over the ranks that have one."""
    by_rank = [stream.pass_losses() for stream in first_processes(streams).values()]
    count, losses = 0, []
    for count, of_ranks in enumerate(zip_longest(*by_rank), start=1):
        if count <= _MOST_PASS_LOSSES and (known := [loss for loss in of_ranks if loss is not None]):
            losses.append(sum(known) / len(known))
    if count:
        yield BackwardPasses(role=role, count=count, losses=losses)


def num_passes(streams: Streams) -> int:
    return sum(each.count for each in backward_passes(Role.REFERENCE, streams))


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
