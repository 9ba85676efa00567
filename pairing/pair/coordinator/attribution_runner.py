"""Runs attribution in a pair when it is due: carries its requests to the ranks, and their answers back to it."""

import time
from collections import defaultdict
from collections.abc import Callable

from pairing.attribution.arbitration import arbitrate
from pairing.attribution.attributions import Attribution, Stage, attributions_of
from pairing.attribution.isolation import isolate
from pairing.attribution.progress import (
    Conversation,
    Nondeterministic,
    Obstacle,
    Progress,
    RanksGone,
    Steps,
    TesterId,
    both_sides,
)
from pairing.attribution.reproducer import next_folder, write_reproducer
from pairing.attribution.requests import Capture, Parcel
from pairing.compare.mismatch import STAGE_CHECKSUM, Divergence, first_divergence
from pairing.compare.streams import COMPILED
from pairing.compare.trace import Trace
from pairing.config.options import parse_duration
from pairing.pair.coordinator.router import Connection, PeerId, Router
from pairing.pair.coordinator.trace_vote import let_it_vote
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import Assembler, in_parts
from pairing.pair.verdict.evidence import erred_again, have_equal_environments, side_at_fault
from pairing.probe.keys import Phase, Role
from pairing.store.diagnoses import Covered
from pairing.store.folder import Journal
from pairing.store.state import RunState


class AttributionRunner:
    def __init__(self, journal: Journal, router: Router, trace: Trace | None) -> None:
        self._journal, self._router, self._trace = journal, router, trace
        self._progress: Progress[Attribution] | None = None
        self._conversation: Conversation | None = None
        self._assemblers: dict[PeerId, Assembler] = defaultdict(Assembler)
        self.seconds = 0.0
        """That all finished ones took."""

    @property
    def due(self) -> Attribution | None:
        """One that is on record, and has not begun."""
        return self._progress.found if self._progress and not self._conversation else None

    @property
    def is_running(self) -> bool:
        return self._conversation is not None

    @property
    def is_testing(self) -> bool:
        """Whether the ranks have logged their operators, and now only answer requests."""
        requests = self._conversation.requests if self._conversation else {}
        return any(not isinstance(each, Capture) for each in requests.values())

    @property
    def seconds_granted(self) -> float:
        return self._conversation.seconds_granted if self._conversation else 0

    def awaits(self, peer_id: PeerId) -> bool:
        return bool(self._conversation and self._conversation.awaits(_rank_of(peer_id)))

    def announce(self, step: int | None) -> None:
        """It goes on record before any replay, so that the verdict waits for it."""
        if start := _attribution_due(self._journal.state, step):
            budget = parse_duration(self._journal.state.job.attribution_budget)
            self._progress = Progress(start, self._journal.record, budget)

    def run(self, then: Callable[[], None]) -> None:
        began = time.monotonic()

        def finish() -> None:
            self._progress = self._conversation = None
            self.seconds += time.monotonic() - began
            then()

        assert self._progress
        self._conversation = Conversation(_attribute(self._progress, self._journal, self._trace), self._send, finish)
        self._conversation.begin()

    def give_up(self, why: str) -> None:
        if self._conversation:
            self._conversation.give_up(why)

    def on_connected(self, connection: Connection) -> None:
        """A script's ranks connect again in the launch that logs their operators."""
        if self._conversation and not connection.is_worker and self.awaits(connection.peer_id):
            self._send(rank := _rank_of(connection.peer_id), self._conversation.requests[rank])

    def on_part(self, peer_id: PeerId, part: pb.Part) -> None:
        if not (self._conversation and self.awaits(peer_id)):
            raise ValueError("an answer came with no request")
        if answer := self._assemblers[peer_id].add(part):
            self._conversation.answer(_rank_of(peer_id), answer)

    def _send(self, rank: TesterId, request: Parcel) -> None:
        if connection := self._router.connections.get(PeerId(*rank)):
            for message in in_parts(request):
                connection.post(message)


def _rank_of(peer_id: PeerId) -> TesterId:
    return TesterId(peer_id.role, -1 if peer_id.rank is None else peer_id.rank)


def _attribution_due(state: RunState, step: int | None) -> Attribution | None:
    """Once for each device. `step` is one that has just differed, and whose weights the ranks still have."""
    findings, kinds = state.findings, {joined.device.kind for pair in state.handshake.rank_pairs() for joined in pair}
    # On XLA an operator only adds a node to a graph, so there is no kernel to isolate.
    if not (findings.first and state.job.max_replays and have_equal_environments(state)) or "xla" in kinds:
        return None
    examined = {rank for each in attributions_of(state).all if each.stage is not Stage.CUT_OFF for rank in each.ranks}
    candidates: list[Divergence | None] = [findings.first]
    if state.workload.replays_in_place and not findings.drifted_apart:
        later = [*(each for each in findings.recent if each.phase is Phase.UPDATE), *findings.in_step(step)]
        # Outside lock-step, only the first of a step is an error of its own.
        later = [each for each in later if each.rank not in examined or not findings.isolates_errors]
        candidates += [first_divergence(later), first_divergence(findings.in_step(step))]
    for divergence in filter(None, candidates):
        mismatch, ranks = divergence.mismatch, divergence.ranks
        is_computed = mismatch.site != STAGE_CHECKSUM and mismatch.phase is not Phase.INPUT
        if is_computed and not examined.issuperset(ranks) and state.workload.can_compute_again(mismatch, step):
            sources = {rank for role in Role for rank in state.workload.sources_of(role, mismatch, ranks)}
            ordered = (*ranks, *sorted(sources.difference(ranks)))
            return Attribution(number=len(attributions_of(state).all) + 1, mismatch=mismatch, ranks=ordered)
    return None


def _attribute(progress: Progress[Attribution], journal: Journal, trace: Trace | None) -> Steps[None]:
    """Isolate, arbitrate, write the reproducer."""
    state, relaunches = journal.state, not journal.state.workload.replays_in_place
    progress.start_the_clock()
    try:
        case = yield from isolate(progress, state.num_ranks, relaunches=relaunches)
        if case and (operator := progress.found.operator):
            progress.store(stage=Stage.ARBITRATING)
            held = {joined.device.id for pair in state.handshake.rank_pairs() for joined in pair}
            yield from arbitrate(progress, case, _devices_for(state, operator.rank), held)
            if trace and relaunches:
                let_it_vote(trace, journal)
            if (role := side_at_fault(state)) and erred_again(state, progress.found, role):
                progress.store(stage=Stage.REPRODUCING)
                folder = journal.folder.path / next_folder(attributions_of(state).all, progress.found.number)
                faulty, healthy = TesterId(role, operator.rank), TesterId(role.peer, operator.rank)
                yield from write_reproducer(progress, faulty, healthy, folder)
        elif (covered := state.last(Covered)) and COMPILED in covered.notes and not progress.found.obstacle:
            why = "its compiled code was run again eagerly, so no kernel that the compiler made was tried"
            progress.store(obstacle=why)
    except Nondeterministic as obstacle:
        # Until an operator is isolated, one that may race is merely somewhere in the block.
        progress.store(stage=Stage.DONE, obstacle=obstacle.why, points_to_software=bool(progress.found.operator))
    except Obstacle as obstacle:
        progress.store(stage=Stage.DONE, obstacle=obstacle.why, points_to_software=obstacle.points_to_software)
    except RanksGone as gone:
        progress.store(stage=Stage.DONE, obstacle=str(gone))
    else:
        progress.store(stage=Stage.DONE)


def _devices_for(state: RunState, number: int) -> list[TesterId]:
    """That rank's on both sides, and then one rank for each other GPU of the same model on their hosts."""
    taken, found = {ranks[number].device.id for ranks in state.handshake.ranks.values()}, both_sides(number)
    for role, ranks in state.handshake.ranks.items():
        for joined in ranks.values():
            is_alike = (joined.host, joined.device.name) == (ranks[number].host, ranks[number].device.name)
            if is_alike and joined.device.id not in taken:
                taken.add(joined.device.id)
                found.append(TesterId(role, joined.rank))
    return found
