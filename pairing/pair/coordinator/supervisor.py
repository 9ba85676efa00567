"""The workers of a run: hands them the job, hears how their ranks ended, and orders a script's reruns."""

import time
from collections import Counter, defaultdict

import structlog

from pairing.compare.saved import Saved, unequal_saves
from pairing.compare.streams import Save
from pairing.compare.trace import Trace
from pairing.config.network import ServerOptions
from pairing.config.options import parse_duration
from pairing.errors import Failure, UsageError
from pairing.hardware.inventory import Capacity
from pairing.pair.coordinator.barrier import StepBarrier
from pairing.pair.coordinator.decisions import order_logged_reruns, order_reruns
from pairing.pair.coordinator.reports import replayed_events
from pairing.pair.coordinator.router import Connection, PeerId, Router
from pairing.pair.coordinator.watchdog import Watchdog
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import ALL_PROBES
from pairing.probe.keys import Role, WorkloadKind
from pairing.store.diagnoses import BackwardPasses, Covered, Flawed, Untrained, Warned
from pairing.store.events import Checkpointed, Failed, Sized, Struck, WorkerJoined, parse_event
from pairing.store.folder import Journal
from pairing.store.from_streams import saved_mismatch
from pairing.store.kinds import workload_class

log = structlog.get_logger()
_FROM_WORKERS = BackwardPasses | Covered | Flawed | Struck | Untrained | Warned
_GRACE_SECONDS = 5
_GRACE_SECONDS_AT_START = 30
_PEER_OUTCOMES = {"passed": "passed", "failed": "also failed in", "unfinished": "had not finished"}


class WorkerSupervisor:
    def __init__(self, journal: Journal, router: Router, options: ServerOptions, trace: Trace | None = None) -> None:
        self._journal, self._state, self._router, self._options = journal, journal.state, router, options
        self.barrier = StepBarrier(journal, router, trace)
        self.watchdog = Watchdog(router, self.barrier, journal.state, options)
        router.on_connected, router.on_message = self._on_connected, self._on_message
        self._exits: dict[PeerId, pb.Exit] = {}
        self._reruns: dict[PeerId, pb.Replayed] = {}
        self._saves: dict[int, dict[Role, list[Save]]] = defaultdict(lambda: defaultdict(list))
        self._crash: tuple[Failed, float] | None = None

    def _on_connected(self, connection: Connection) -> None:
        self.barrier.attribution.on_connected(connection)
        if connection.is_worker:
            log.info("worker joined", role=connection.peer_id.role.value, host=connection.hello.host)
            self._journal.record(WorkerJoined(role=connection.peer_id.role, host=connection.hello.host))
            if not self._router.missing_roles():
                try:
                    self._assign(self._router.workers())
                except UsageError as error:
                    self.barrier.fail(Failed(failure=Failure.USAGE, role=connection.peer_id.role, detail=str(error)))

    def _on_message(self, peer_id: PeerId, message: pb.Message) -> None:
        self.watchdog.allow_for_own_pause()
        if self._state.ended:
            return
        if peer_id.rank is not None:
            self.barrier.on_message(peer_id, message)
        elif message.HasField("exit"):
            self._on_exit(peer_id, message.exit)
        elif message.HasField("event") and isinstance(event := parse_event(message.event), _FROM_WORKERS):
            self._journal.record(event)
        elif message.HasField("saved"):
            saved = Saved.model_validate_json(message.saved)
            self._saves[saved.rank][peer_id.role].append(saved.save)
        elif message.HasField("replayed"):
            self._on_rerun(peer_id, message.replayed)
        else:
            raise ValueError(f"a worker sends no {message.WhichOneof('body')}")

    def inspect(self) -> Failed | None:
        """A crash, once the other side has had a moment to show whether it gets through the same work."""
        if not self._crash:
            return None
        (failed, deadline), peer = self._crash, self._crash[0].role.peer
        exits = [outcome for peer_id, outcome in self._exits.items() if peer_id.role is peer]
        if any(outcome.failure for outcome in exits):
            outcome = "failed"
        elif len(exits) == len(self._router.workers(peer)) or self.barrier.has_done_its_part(peer):
            outcome = "passed"
        elif time.monotonic() > deadline:
            outcome = "unfinished"
        else:
            return None
        detail = f"{failed.detail.rstrip('.')}; the {peer} {_PEER_OUTCOMES[outcome]} {self._work_under_way()}"
        return failed.model_copy(update={"detail": detail, "peer": outcome})

    def _work_under_way(self) -> str:
        barrier = self.barrier
        if not barrier.has_begun:
            return "start-up"
        if barrier.attribution.is_running:
            return "attribution"
        if barrier.has_done_the_last_step:
            return "shutdown"
        return f"the replay of step {barrier.step}" if barrier.is_replaying else f"step {barrier.step}"

    def _assign(self, workers: list[Connection]) -> None:
        state, workloads = self._state, {connection.hello.workload for connection in workers}
        if len(workloads) > 1:
            raise UsageError("one worker has a command after --, and another has none")
        hosts = [capacity_in(each.hello) for each in workers if each.peer_id.role is state.kind.roles[-1]]
        sharing, saved = max(Counter(each.hello.host for each in workers).values()), state.last(Checkpointed)
        job = workload_class(WorkloadKind(workloads.pop())).fit(state.job, state.kind, hosts, sharing)
        if job != state.job:
            self._journal.record(Sized(job=job))
        for connection in workers:
            assignment = pb.Assignment(
                job=state.job.model_dump_json(),
                paired=state.compares,
                timeout_seconds=parse_duration(self._options.timeout),
                reconnect_seconds=parse_duration(self._options.reconnect),
                node=connection.peer_id.node,
                command_label=self._router.command_label(connection.hello),
                checkpoints=str(self._journal.folder.path.resolve() / "checkpoints"),
                resume_step=saved.step if saved else 0,
                resume_digests=saved.digests[connection.peer_id.role] if saved else (),
            )
            connection.post(pb.Message(assignment=assignment))

    def _on_exit(self, peer_id: PeerId, outcome: pb.Exit) -> None:
        barrier = self.barrier
        self._exits[peer_id] = outcome
        if outcome.was_asked_to_stop and barrier.has_finished:
            barrier.end()
        elif outcome.was_asked_to_stop:
            barrier.fail(_failure_of(peer_id.role, outcome))
        elif outcome.failure:
            self._on_failure(_failure_of(peer_id.role, outcome))
        elif not barrier.has_released_ranks and not self._crash:
            what = "ranks ended early" if barrier.has_begun else "command ran no torch code"
            barrier.end(f"the {peer_id.role}'s {what}")
        elif len(self._exits) == len(self._router.workers()) and not self._crash:
            if order := order_reruns(self._state):
                barrier.attribution.announce(step=None)
                self._tell_workers(order)
            else:
                self._compare_saves()
                barrier.end()

    def _compare_saves(self) -> None:
        """No rerun follows. What a script saves may come from code that no probe sees, so it accuses nobody."""
        if self._state.findings.first:
            return
        for rank, saves in sorted(self._saves.items()):
            for save, name in unequal_saves(saves[Role.REFERENCE], saves[Role.SUSPECT]):
                if "files-differ" in self._state.job.allow:
                    detail = f"{name} in {save.file} differs between the sides"
                    self._journal.record(Warned(kind="files-differ", detail=detail, source=save.source))
                else:
                    step = self._state.training.steps + 1 if save.step is None else save.step
                    self._journal.record(saved_mismatch(step, rank, f"{name} in {save.file}"))
                return

    def _on_failure(self, failed: Failed) -> None:
        if failed.failure not in (Failure.WORKLOAD, Failure.KILLED) or not self._state.compares:
            self.barrier.fail(failed)
        elif not self._crash:
            usual = self._state.training.latest_step_seconds
            wait = _GRACE_SECONDS + usual if self.barrier.has_begun else _GRACE_SECONDS_AT_START
            self._crash = failed, time.monotonic() + wait
            # The reference must not stand waiting for a suspect that is gone to free its window.
            release = pb.Message(relay=pb.PeerMessage(release={"below": ALL_PROBES}).SerializeToString())
            for peer_id, connection in self._router.connections.items():
                if failed.role is Role.SUSPECT and peer_id.role is Role.REFERENCE and peer_id.rank is not None:
                    connection.post(release)
        elif failed.failure is Failure.KILLED and failed.role is self._crash[0].role:
            self._crash = failed, self._crash[1]  # The other hosts of that side only lost their collectives.

    def _tell_workers(self, order: pb.Decision) -> None:
        for connection in self._router.workers():
            connection.post(pb.Message(decision=order))

    def _on_rerun(self, peer_id: PeerId, reply: pb.Replayed) -> None:
        attribution = self.barrier.attribution
        if attribution.is_running:
            how = reply.failure or "ended before it was asked anything"
            attribution.give_up(f"the {peer_id.role}'s logged rerun {how}")
            return
        self._reruns[peer_id] = reply
        if self._state.findings.first and len(self._reruns) == len(self._router.workers()):
            for replayed in replayed_events(self._state.findings.first.mismatch.step, self._reruns):
                self._journal.record(replayed)
            if due := attribution.due:
                self._router.forget_ranks()
                attribution.run(then=self.barrier.end)
                self._tell_workers(order_logged_reruns(self._state, due.mismatch))
            else:
                self.barrier.end()


def capacity_in(hello: pb.Hello) -> Capacity:
    return Capacity(hello.cores, hello.gpus, hello.gpu_bytes, hello.uncounted)


def _failure_of(role: Role, outcome: pb.Exit) -> Failed:
    rank = outcome.rank if outcome.HasField("rank") else None
    return Failed(failure=outcome.failure, role=role, rank=rank, detail=outcome.detail, output=outcome.output)
