"""The workers of a run: hands them the job, hears how their ranks ended, and orders a script's reruns."""

import time
from collections import Counter

import structlog

from pairing.coordinator.decisions import order_reruns
from pairing.coordinator.options import Hosting
from pairing.coordinator.referee import Referee
from pairing.coordinator.seats import Seat, Who
from pairing.coordinator.service import Service
from pairing.coordinator.steps import replayed_events
from pairing.job.config import for_script
from pairing.job.errors import UsageError
from pairing.job.keys import Role
from pairing.job.options import parse_duration
from pairing.job.preflight import check_script_options
from pairing.job.sizing import sized
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.convert import to_event
from pairing.protocol.wire import EVERYTHING_PASSED
from pairing.results.events import Covered, Failed, Failure, Sized
from pairing.results.journal import Journal

log = structlog.get_logger()
_AFTERMATH_SECONDS = 5
_AFTERMATH_SECONDS_AT_START = 30
_AFTERMATH = {"passed": "passed", "failed": "also failed in", "unfinished": "had not finished"}


class Crew:
    def __init__(self, journal: Journal, service: Service, referee: Referee, hosting: Hosting) -> None:
        self._journal, self._state, self._service = journal, journal.state, service
        self._referee, self._hosting = referee, hosting
        self._exits: dict[Who, pb.Exit] = {}
        self._reruns: dict[Who, pb.Replayed] = {}
        self._crash: tuple[Failed, float] | None = None

    def on_seated(self, seat: Seat) -> None:
        if seat.who.rank is None:
            log.info("worker joined", role=seat.who.role.value, host=seat.hello.host)
            if not self._service.missing_roles():
                try:
                    self._assign(self._service.workers())
                except UsageError as error:
                    self._referee.fail(Failed(failure=Failure.USAGE, role=seat.who.role, detail=str(error)))

    def on_message(self, who: Who, message: pb.Message) -> None:
        if self._state.ended:
            return
        if who.rank is not None:
            self._referee.on_message(who, message)
        elif message.HasField("exit"):
            self._on_exit(who, message.exit)
        elif message.HasField("replayed"):
            self._on_rerun(who, message.replayed)
        else:
            raise ValueError(f"a worker sends no {message.WhichOneof('body')}")

    def inspect(self) -> Failed | None:
        """A crash, once the other side has had a moment to show whether it gets through the same work."""
        if not self._crash:
            return None
        (failed, deadline), peer = self._crash, self._crash[0].role.peer
        exits = [outcome for who, outcome in self._exits.items() if who.role is peer]
        if any(outcome.failure for outcome in exits):
            outcome = "failed"
        elif len(exits) == len(self._service.workers(peer)) or self._referee.has_done_its_part(peer):
            outcome = "passed"
        elif time.monotonic() > deadline:
            outcome = "unfinished"
        else:
            return None
        detail = f"{failed.detail.rstrip('.')}; the {peer} {_AFTERMATH[outcome]} {self._work_under_way()}"
        return failed.model_copy(update={"detail": detail, "peer": outcome})

    def _work_under_way(self) -> str:
        referee = self._referee
        if not referee.has_begun:
            return "start-up"
        if referee.has_done_the_last_step:
            return "shutdown"
        return f"{'the replay of ' * referee.is_replaying}step {referee.step}"

    def _assign(self, workers: list[Seat]) -> None:
        state, scripted = self._state, {seat.hello.scripted for seat in workers}
        if len(scripted) > 1:
            raise UsageError("one worker has a command after --, and another has none")
        self._referee.scripted = scripted.pop()
        if self._referee.scripted:
            job = for_script(state.job)
            check_script_options(job, paired=True)
        else:
            tested = [seat.hello for seat in workers if seat.who.role is state.started.roles[-1]]
            on_cpu = state.job.device == "cpu" or not all(hello.gpu_bytes for hello in tested)
            num_devices = sum(hello.cores if on_cpu else hello.gpus for hello in tested)
            sharing = max(Counter(seat.hello.host for seat in workers).values())  # Both sides may be on each GPU.
            job = sized(state.job, num_devices, 0 if on_cpu else min(hello.gpu_bytes for hello in tested) // sharing)
        if job != state.job:
            self._journal.record(Sized(job=job))
        for seat in workers:
            assignment = pb.Assignment(
                job=state.job.model_dump_json(),
                paired=state.paired,
                timeout_seconds=parse_duration(self._hosting.timeout),
                reconnect_seconds=parse_duration(self._hosting.reconnect),
                node=seat.who.node,
                checkpoints=str(state.job.checkpoint_dir or self._journal.folder.path.resolve() / "checkpoints"),
                resume_step=state.checkpoint.step if state.checkpoint else 0,
                resume_digests=state.checkpoint.digests[seat.who.role] if state.checkpoint else (),
            )
            seat.post(pb.Message(assignment=assignment))

    def _on_exit(self, who: Who, outcome: pb.Exit) -> None:
        referee = self._referee
        self._exits[who] = outcome
        if outcome.HasField("covered"):
            self._journal.record(to_event(Covered, outcome.covered))
        if outcome.was_asked_to_stop and referee.has_finished:
            referee.end(referee.cut_short)
        elif outcome.was_asked_to_stop:
            referee.fail(to_event(Failed, outcome, role=who.role))
        elif outcome.failure:
            self._on_failure(to_event(Failed, outcome, role=who.role))
        elif not referee.has_released_ranks and not self._crash:
            referee.end(f"the {who.role}'s {'ranks ended early' if referee.has_begun else 'command ran no torch code'}")
        elif len(self._exits) == len(self._service.workers()) and not self._crash:
            if order := order_reruns(self._state) if referee.scripted else None:
                for seat in self._service.workers():
                    seat.post(pb.Message(decision=order))
            else:
                referee.end(referee.cut_short)

    def _on_failure(self, failed: Failed) -> None:
        if failed.failure not in (Failure.WORKLOAD, Failure.KILLED) or not self._state.paired:
            self._referee.fail(failed)
        elif not self._crash:
            usual = self._state.last_step.seconds if self._state.steps and self._state.last_step else 0
            wait = _AFTERMATH_SECONDS + usual if self._referee.has_begun else _AFTERMATH_SECONDS_AT_START
            self._crash = failed, time.monotonic() + wait
            # The reference must not stand waiting for a suspect that is gone to free its window.
            release = pb.Message(relay=pb.PeerMessage(passed=EVERYTHING_PASSED).SerializeToString())
            for who, seat in self._service.seats.items():
                if failed.role is Role.SUSPECT and who.role is Role.REFERENCE and who.rank is not None:
                    seat.post(release)
        elif failed.failure is Failure.KILLED and failed.role is self._crash[0].role:
            self._crash = failed, self._crash[1]  # The other hosts of that side only lost their collectives.

    def _on_rerun(self, who: Who, reply: pb.Replayed) -> None:
        self._reruns[who] = reply
        if self._state.first and len(self._reruns) == len(self._service.workers()):
            for replayed in replayed_events(self._state.first.mismatch.step, self._reruns):
                self._journal.record(replayed)
            self._referee.end(self._referee.cut_short)
