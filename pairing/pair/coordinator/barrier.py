"""The barrier that all ranks meet at in each step: turns their messages into events, and answers with decisions."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from pairing.attribution.attributions import BeyondRounding
from pairing.compare.criterion import CRITERIA
from pairing.compare.mismatch import Mismatch
from pairing.compare.trace import Trace
from pairing.errors import Failure
from pairing.guards.alarms import Alarm
from pairing.pair.coordinator.attribution_runner import AttributionRunner
from pairing.pair.coordinator.decisions import StepStatus, decide, order_inspection
from pairing.pair.coordinator.reports import Reports, check_checksums, losses_of, of_side, replayed_events, step_event
from pairing.pair.coordinator.resuming import ResumedRun
from pairing.pair.coordinator.router import PeerId, Router
from pairing.pair.coordinator.trace_vote import let_it_vote
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.verdict.evidence import Voted
from pairing.probe.keys import Role
from pairing.record import Event, RankFact
from pairing.script.script_workload import Provenance
from pairing.store.events import Checkpointed, Detected, Ended, Failed, Finished, Health, Scores, parse_event
from pairing.store.folder import Journal
from pairing.store.handshake import Joined, in_job
from pairing.verdict.rules import rules_of

# Measuring the drift may take a twenty-fifth of the time.
_DRIFT_SPACING = 25


class StepBarrier:
    def __init__(self, journal: Journal, router: Router, trace: Trace | None) -> None:
        self.has_done_the_last_step = self.has_released_ranks = False
        self.step = saved.step + 1 if (saved := journal.state.last(Checkpointed)) else 0
        """The one under way."""
        self._why_stopped: str | None = "its ranks ended early"
        self._journal, self._state, self._router, self._trace = journal, journal.state, router, trace
        self._resumed = ResumedRun(journal)
        self.attribution = AttributionRunner(journal, router, trace)
        self._ranks: set[PeerId] = set()
        self._ready: set[PeerId] = set()
        self._arrived: dict[str, dict[PeerId, Any]] = defaultdict(dict)
        self._computed: Reports = {}
        self._hidden: list[Mismatch] = []
        """Those of this step that only a checksum has shown."""
        self._decision = pb.Decision()
        self._differs = False
        """Since the last inspection could have been ordered."""
        self._after_inspection: Callable[[], None] = self._decide
        self._began = self._decided = self._drift_affordable = 0.0

    @property
    def has_begun(self) -> bool:
        return bool(self._ranks) and self._ready == self._ranks

    def missing_ranks(self) -> list[tuple[Role, int | None]]:
        """Those of a script that have not joined, once another has."""
        return [(each.role, each.rank) for each in sorted(self._ranks - self._ready, key=lambda each: each.rank or 0)]

    def is_waiting(self, peer_id: PeerId) -> bool:
        """Whether a rank has done its part, and only waits for a decision."""
        if self.attribution.is_running:
            return not self.attribution.awaits(peer_id)
        return any(peer_id in arrived for stage, arrived in self._arrived.items() if stage != "update")

    @property
    def has_finished(self) -> bool:
        """Whether all that is left is for processes to exit. A script's exit status is still to come."""
        return self.has_released_ranks and not self._state.workload.can_end_by_itself

    @property
    def is_replaying(self) -> bool:
        return self._decision.action == pb.Decision.REPLAY

    def has_done_its_part(self, role: Role) -> bool:
        """Whether every rank of a side has got through what is under way, and only waits for the other side."""
        if not self.has_begun:
            ranks = self._state.handshake.ranks[role]
            return any(sum(ready.role is role for ready in self._ready) == each.num_ranks for each in ranks.values())
        return all(self.is_waiting(peer_id) for peer_id in self._ranks if peer_id.role is role)

    def on_message(self, peer_id: PeerId, message: pb.Message) -> None:
        match message.WhichOneof("body"):
            case "event":
                self._on_event(peer_id, parse_event(message.event), message.sample)
            case "report" if message.report.stage == pb.Report.COMPUTE:
                self._gather("compute", peer_id, message.report, self._on_computed)
            case "report":
                self._gather("update", peer_id, message.report, self._on_updated)
            case "replayed":
                self._gather("replay", peer_id, message.replayed, self._on_replayed)
            case "inspected":
                self._gather("inspect", peer_id, message.inspected, self._on_inspected)
            case "part":
                self.attribution.on_part(peer_id, message.part)
            case "finish":
                self._gather("finish", peer_id, message.finish, self._on_finished)
            case body:
                raise ValueError(f"a rank sends no {body}")

    def _on_event(self, peer_id: PeerId, event: Event, sample: bytes) -> None:
        match event:
            case Joined() if (event.role, event.rank) == (peer_id.role, peer_id.rank):
                self._on_ready(peer_id, event)
            case Detected() | Mismatch():
                if self._resumed.is_new(event):
                    self._journal.record(event, sample)
            case Alarm() if self._state.interruptions and event in self._state.all(Alarm):
                pass  # Raised again in a step that a resumed run repeats.
            case Alarm() | BeyondRounding() | Health() | Provenance() | RankFact() | Scores():
                self._journal.record(event)
            case _:
                raise ValueError(f"this rank sends no such {vars(event)['event']} event")

    def fail(self, failed: Failed) -> None:
        if not self._state.ended:
            self._journal.record(failed)
            self.end(f"the {failed.role} {failed.detail}")

    def end(self, interruption: str | None = None) -> None:
        self._journal.record(Ended(cut_short=interruption or self._why_stopped))

    def _gather(self, stage: str, peer_id: PeerId, body: object, then: Callable[[dict[PeerId, Any]], None]) -> None:
        if peer_id not in self._ready or not self._ranks:
            raise ValueError("a report came before the handshake")
        self._arrived[stage][peer_id] = body
        if len(self._arrived[stage]) == len(self._ranks):
            then(self._arrived.pop(stage))

    def _tell_ranks(self, decision: pb.Decision) -> None:
        self._decision, self._decided = decision, time.monotonic()
        for peer_id in self._ranks:
            self._router.connections[peer_id].post(pb.Message(decision=decision))

    def _on_ready(self, peer_id: PeerId, joined: Joined) -> None:
        if change := self._resumed.what_changed(joined):
            return self.fail(Failed(failure=Failure.USAGE, role=peer_id.role, detail=change))
        self._journal.record(joined)
        if peer_id in self._ready:  # A script's rank has gone on to compute on a further device.
            return None
        self._ready.add(peer_id)
        expected = {PeerId(role, rank) for role in self._state.kind.roles for rank in range(joined.num_ranks)}
        if self._state.handshake.differences(in_job):
            self.end("the sides run different jobs")
        elif self._state.workload.joins_rank_by_rank:
            self._ranks, self._began = expected, time.monotonic()
            if self._ready.issuperset(pair := [PeerId(role, peer_id.rank) for role in Role]):
                for each in pair:
                    self._router.connections[each].post(pb.Message(decision=self._first_decision()))
        elif self._ready == expected:
            self._ranks, self._began = expected, time.monotonic() - self._state.training.stepping_seconds
            self._tell_ranks(self._first_decision())
        return None

    def _first_decision(self) -> pb.Decision:
        return pb.Decision(checks_kernels=rules_of(self._state).is_on_one_device)

    def _on_computed(self, reports: Reports) -> None:
        self._computed = reports
        self._check(reports)
        step = next(iter(reports.values())).step
        if self._differs and self._state.workload.replays_in_place:
            self.attribution.announce(step if self._has_mismatches(reports) else None)
        self._inspect(step, then=self._decide)

    def _check(self, reports: Reports) -> None:
        for mismatch in check_checksums(reports, CRITERIA[self._state.job.mode]):
            self._journal.record(mismatch)
            self._hidden.append(mismatch)
        self._differs |= self._has_mismatches(reports)

    def _has_mismatches(self, reports: Reports) -> bool:
        return bool(self._hidden) or any(report.mismatched for report in reports.values())

    def _inspect(self, step: int, then: Callable[[], None]) -> None:
        order = order_inspection(self._state, step, differs=self._differs)
        self._differs = False
        if order is None:
            return then()
        self._after_inspection = then
        return self._tell_ranks(order)

    def _on_inspected(self, replies: dict[PeerId, pb.Inspected]) -> None:
        for role in Role:
            found = (each for reply in of_side(role, replies) for each in reply.corrupted)
            if event := self._state.workload.inspected(self._decision.step, role, found):
                self._journal.record(event)
        self._after_inspection()

    def _on_replayed(self, replies: dict[PeerId, pb.Replayed]) -> None:
        for replayed in replayed_events(self._decision.step, replies):
            self._journal.record(replayed)
        self._decide()

    def _let_the_trace_vote(self) -> None:
        if self._trace and not self._state.last(Voted):
            let_it_vote(self._trace, self._journal)

    def _decide(self) -> None:
        self._let_the_trace_vote()
        now, reports = time.monotonic(), list(self._computed.values())
        finals = {report.final for report in reports}
        status = StepStatus(
            step=reports[0].step,
            reference_loss=losses_of(self._computed).get(Role.REFERENCE, 0.0),
            elapsed_seconds=now - self._began - self.attribution.seconds,
            differs=self._has_mismatches(self._computed),
            is_uneven=len(finals) > 1,
            can_afford_drift=now >= self._drift_affordable,
            may_defer_update=all(report.may_defer_update for report in reports),
        )
        decision, why_stop = decide(self._state, status)
        if decision.action != pb.Decision.REPLAY and self.attribution.due:
            return self.attribution.run(then=self._decide)
        if why_stop or decision.last or finals == {True}:
            self._why_stopped = why_stop
        self.step = status.step + decision.defer_update
        return self._tell_ranks(decision)

    def _on_updated(self, reports: Reports) -> None:
        self._check(reports)
        self._let_the_trace_vote()
        if any(report.drift_squares for report in reports.values()):
            now = time.monotonic()
            self._drift_affordable = now + _DRIFT_SPACING * (now - self._decided)
        self._record_step(reports)
        done = next(iter(reports.values())).step
        self.step, self.has_done_the_last_step = done + 1, self._decision.last
        if all(report.HasField("checkpoint") for report in reports.values()):
            digests = {role: [each.checkpoint for each in of_side(role, reports)] for role in self._state.kind.roles}
            self._journal.record(Checkpointed(step=done, digests=digests))

    def _record_step(self, updated: Reports) -> None:
        computed, hidden, self._computed, self._hidden = self._computed, self._hidden, {}, []
        if computed or updated:
            job, measured = self._state.job, self._decision.measure_drift
            step = step_event(job, computed, updated, hidden, measured, self._router.wire_bytes)
            is_empty = not (step.complete or step.compared or step.unmatched or step.losses)  # A script's last may be.
            if not is_empty and (news := self._resumed.news_in(step)):
                self._journal.record(news)

    def _on_finished(self, finishes: dict[PeerId, int]) -> None:
        self._record_step(updated={})
        self.has_done_the_last_step = True
        if self._differs and self._state.workload.replays_in_place:
            self.attribution.announce(step=None)
        self._inspect(self.step, then=partial(self._release, finishes))

    def _release(self, finishes: dict[PeerId, int]) -> None:
        if self.attribution.due:
            return self.attribution.run(then=partial(self._release, finishes))
        for role in self._state.kind.roles:
            self._journal.record(Finished.of_ranks(role, self._state.workload.final_digests(of_side(role, finishes))))
        self.has_released_ranks = True
        return self._tell_ranks(pb.Decision())
