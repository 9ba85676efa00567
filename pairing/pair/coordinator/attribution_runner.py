"""Carries an attribution's requests to the ranks, and their answers back to it."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from pairing.attribution.attributions import Attribution
from pairing.attribution.progress import Progress, RanksGone, Steps, TesterId
from pairing.attribution.requests import Capture, Parcel
from pairing.compare.trace import Trace
from pairing.config.options import parse_duration
from pairing.pair.coordinator.procedure import attribute, attribution_due
from pairing.pair.coordinator.router import Connection, PeerId, Router
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import Assembler, in_parts
from pairing.store.folder import Journal


class AttributionRunner:
    def __init__(self, journal: Journal, router: Router, trace: Trace | None) -> None:
        self._journal, self._router, self._trace = journal, router, trace
        self._progress: Progress[Attribution] | None = None
        self._steps: Steps[None] | None = None
        self._requests: Mapping[TesterId, Parcel] = {}
        self._answers: dict[TesterId, Parcel] = {}
        self._assemblers: dict[PeerId, Assembler] = defaultdict(Assembler)
        self.seconds = 0.0
        """That all finished ones took."""

    @property
    def due(self) -> Attribution | None:
        """One that is on record, and has not begun."""
        return self._progress.found if self._progress and not self._steps else None

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    @property
    def is_testing(self) -> bool:
        """Whether the ranks have logged their operators, and now only answer requests."""
        return any(not isinstance(each, Capture) for each in self._requests.values())

    @property
    def seconds_granted(self) -> float:
        """How long the open requests may rightly take, with no sign of progress."""
        return max((each.longest_silence for each in self._requests.values()), default=0)

    def awaits(self, peer_id: PeerId) -> bool:
        return (rank := _rank_of(peer_id)) in self._requests and rank not in self._answers

    def announce(self, step: int | None) -> None:
        """It goes on record before any replay, so that the verdict waits for it."""
        if start := attribution_due(self._journal.state, step):
            self._progress = Progress(
                start, self._journal.record, parse_duration(self._journal.state.job.attribution_budget)
            )

    def run(self, then: Callable[[], None]) -> None:
        assert self._progress
        self._then, self._began, self._steps = (
            then,
            time.monotonic(),
            attribute(self._progress, self._journal, self._trace),
        )
        self._advance(partial(next, self._steps))

    def give_up(self, why: str) -> None:
        if self._steps:
            self._advance(partial(self._steps.throw, RanksGone(why)))

    def on_connected(self, connection: Connection) -> None:
        """A script's ranks connect again in the launch that logs their operators."""
        if not connection.is_worker and self.awaits(connection.peer_id):
            self._send(_rank_of(connection.peer_id))

    def on_part(self, peer_id: PeerId, part: pb.Part) -> None:
        if not (self._steps and self.awaits(peer_id)):
            raise ValueError("an answer came with no request")
        if answer := self._assemblers[peer_id].add(part):
            self._answers[_rank_of(peer_id)] = answer
            if len(self._answers) == len(self._requests):
                self._advance(partial(self._steps.send, {rank: self._answers[rank] for rank in self._requests}))

    def _advance(self, resume: Callable[[], Mapping[TesterId, Parcel]]) -> None:
        try:
            self._requests, self._answers = resume(), {}
        except StopIteration:
            self._progress, self._steps, self._requests, self._answers = None, None, {}, {}
            self.seconds += time.monotonic() - self._began
            return self._then()
        for rank in self._requests:
            self._send(rank)
        return None

    def _send(self, rank: TesterId) -> None:
        if connection := self._router.connections.get(PeerId(*rank)):
            for message in in_parts(self._requests[rank]):
                connection.post(message)


def _rank_of(peer_id: PeerId) -> TesterId:
    return TesterId(peer_id.role, -1 if peer_id.rank is None else peer_id.rank)
