"""Follows the ranks through a run: turns their messages into events, and answers with decisions."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pairing.coordinator.decisions import Moment, decide, order_reruns
from pairing.coordinator.seats import Who
from pairing.coordinator.service import Service
from pairing.coordinator.steps import Reports, check_rollups, losses_of, replayed_events, step_event
from pairing.job.keys import Role
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.convert import to_arrays, to_event
from pairing.results.events import Ended, Failed, Failure, Finished, Health, Joined, Mismatch, Scores
from pairing.results.journal import Journal
from pairing.results.trace import Trace
from pairing.results.witness import vote

# Measuring the drift may take a twenty-fifth of the time.
_DRIFT_SPACING = 25


class Referee:
    def __init__(
        self,
        journal: Journal,
        service: Service,
        witness: Trace | None,
    ) -> None:
        self.scripted: dict[Role, bool] = {}
        self._witness = witness
        self._reruns: dict[Who, pb.Replayed] = {}
        self.has_released_ranks = False
        self._journal, self._state, self._service = journal, journal.state, service
        self._everyone: list[Who] = []
        self._arrived: dict[str, dict[Who, Any]] = defaultdict(dict)
        self._computed: Reports = {}
        self._decision = pb.Decision()
        self._exited: set[Role] = set()
        self._cut_short: str | None = "its ranks ended early"
        self._began = self._decided = self._drift_affordable = 0.0

    @property
    def has_begun(self) -> bool:
        return bool(self._everyone)

    def is_waiting(self, who: Who) -> bool:
        """Whether a rank has done its part, and only waits for a decision."""
        return any(who in arrived for stage, arrived in self._arrived.items() if stage != "update")

    def on_message(self, who: Who, message: pb.Message) -> None:
        if self._state.ended:
            return
        match message.WhichOneof("body"), who.rank:
            case "ready", int(rank):
                self._on_ready(to_event(Joined, message.ready, role=who.role, rank=rank))
            case "mismatch", int(rank):
                mismatch = to_event(Mismatch, message.mismatch, rank=rank)
                self._journal.record(mismatch, to_arrays(message.mismatch.sample) if mismatch.difference else None)
            case "report", int() if message.report.stage == pb.Report.COMPUTE:
                self._gather("compute", who, message.report, self._on_computed)
            case "report", int():
                self._gather("update", who, message.report, self._on_updated)
            case "replayed", int():
                self._gather("replay", who, message.replayed, self._on_replayed)
            case "replayed", None:
                self._on_rerun(who, message.replayed)
            case "health", int(rank):
                self._journal.record(to_event(Health, message.health, role=who.role, rank=rank))
            case "scores", int():
                self._journal.record(to_event(Scores, message.scores))
            case "finish", int():
                self._gather("finish", who, message.finish, self._on_finished)
            case "exit", None:
                self._on_exit(who.role, message.exit)
            case body, _:
                raise ValueError(f"the coordinator takes no {body} from there")

    def on_worker(self, role: Role, scripted: bool) -> None:
        self.scripted[role] = scripted
        if len(set(self.scripted.values())) > 1:
            detail = "one worker has a command after --, and the other has none"
            self.fail(Failed(failure=Failure.USAGE, role=role, detail=detail))

    def fail(self, failed: Failed) -> None:
        if not self._state.ended:
            self._journal.record(failed)
            self.end(f"the {failed.role} {failed.detail}")

    def end(self, cut_short: str | None) -> None:
        if not self._state.ended:
            self._record_step(updated={})
            self._journal.record(Ended(cut_short=cut_short))

    def _gather(self, stage: str, who: Who, body: object, then: Callable[[dict[Who, Any]], None]) -> None:
        if who not in self._everyone:
            raise ValueError("a report came before the handshake")
        self._arrived[stage][who] = body
        if len(self._arrived[stage]) == len(self._everyone):
            then(self._arrived.pop(stage))

    def _tell_ranks(self, decision: pb.Decision) -> None:
        self._decision, self._decided = decision, time.monotonic()
        for who in self._everyone:
            self._service.seats[who].post(pb.Message(decision=decision))

    def _on_ready(self, joined: Joined) -> None:
        self._journal.record(joined)
        sides = self._state.ranks
        if self._state.differences(lambda each: each.identity):
            self.end("the sides run different jobs")
        elif all(ranks.keys() == set(range(joined.num_ranks)) for ranks in sides.values()):
            self._everyone = [Who(role, rank) for role, ranks in sides.items() for rank in ranks]
            self._began = time.monotonic()
            self._tell_ranks(pb.Decision())

    def _on_computed(self, reports: Reports) -> None:
        self._computed = reports
        for mismatch in check_rollups(reports):
            self._journal.record(mismatch)
        self._decide()

    def _on_replayed(self, replies: dict[Who, pb.Replayed]) -> None:
        for replayed in replayed_events(self._decision.step, replies):
            self._journal.record(replayed)
        self._decide()

    def _consult_witness(self) -> None:
        if self._witness and (origin := self._state.first) and not self._state.vote:
            self._journal.record(vote(self._witness, self._state, origin.mismatch))

    def _decide(self) -> None:
        self._consult_witness()
        now = time.monotonic()
        finals = {report.final for report in self._computed.values()}
        moment = Moment(
            step=next(iter(self._computed.values())).step,
            reference_loss=losses_of(self._computed).get(Role.REFERENCE, 0.0),
            elapsed_seconds=now - self._began,
            scripted=any(self.scripted.values()),
            is_uneven=len(finals) > 1,
            can_afford_drift=now >= self._drift_affordable,
        )
        decision, why_stop = decide(self._state, moment)
        if why_stop or decision.last or finals == {True}:
            self._cut_short = why_stop
        self._tell_ranks(decision)

    def _on_updated(self, reports: Reports) -> None:
        for mismatch in check_rollups(reports):
            self._journal.record(mismatch)
        self._consult_witness()
        if any(report.drift_squares for report in reports.values()):
            now = time.monotonic()
            self._drift_affordable = now + _DRIFT_SPACING * (now - self._decided)
        self._record_step(reports)

    def _record_step(self, updated: Reports) -> None:
        computed, self._computed = self._computed, {}
        if computed or updated:
            mode, measured = self._state.job.mode, self._decision.measure_drift
            step = step_event(mode, computed, updated, measured, self._service.wire_bytes)
            if step.complete or step.compared or step.losses:  # A script's last report may be empty.
                self._journal.record(step)

    def _on_finished(self, finishes: dict[Who, pb.Finish]) -> None:
        self._record_step(updated={})
        for role in self._state.started.roles:
            digests = [finish.digest for who, finish in sorted(finishes.items()) if who.role is role]
            self._journal.record(Finished.of_ranks(role, digests))
        self.has_released_ranks = True
        self._tell_ranks(pb.Decision())

    def _on_exit(self, role: Role, outcome: pb.Exit) -> None:
        self._exited.add(role)
        if outcome.failure:
            self.fail(to_event(Failed, outcome, role=role))
        elif not self.has_released_ranks:
            self.end(f"the {role}'s ranks ended early" if self.has_begun else f"the {role}'s command ran no torch code")
        elif len(self._exited) == len(self._state.started.roles):
            if order := order_reruns(self._state) if any(self.scripted.values()) else None:
                self._decision = order
                for each in Role:
                    self._service.seats[Who(each)].post(pb.Message(decision=order))
            else:
                self.end(self._cut_short)

    def _on_rerun(self, who: Who, reply: pb.Replayed) -> None:
        self._reruns[who] = reply
        if len(self._reruns) == len(Role):
            for replayed in replayed_events(self._decision.step, self._reruns):
                self._journal.record(replayed)
            self.end(self._cut_short)
