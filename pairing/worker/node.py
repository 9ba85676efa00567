"""`pairing worker`: joins the coordinator, runs this node's ranks, and reports how they ended."""

import os
import secrets
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import structlog

from pairing.attach.launcher import trackers_turned_off
from pairing.config.job import Job
from pairing.config.network import Rendezvous
from pairing.config.secrets import redact
from pairing.errors import Failure
from pairing.hardware.inventory import capacity, host_name
from pairing.probe.keys import Role, Workload
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.wire import HEARTBEAT_SECONDS, PROTOCOL
from pairing.verdict.rules import EXIT_CODES, Verdict
from pairing.worker.link import Endpoint, Link, Plan, Timeouts
from pairing.worker.work import BuiltInJob, Script

log = structlog.get_logger()
_FINISHING_SECONDS = 5


@dataclass(frozen=True)
class WorkerOptions:
    """What a worker's own command line decides."""

    role: Role
    endpoint: Endpoint
    wait_seconds: float
    overrides: dict[str, object] = field(default_factory=dict)
    """The job's options that may differ by node, such as where its data lies."""
    command: tuple[str, ...] = ()
    record: Path | None = None
    rendezvous: Rendezvous = field(default_factory=Rendezvous)

    @property
    def workload(self) -> Workload:
        return Workload.SCRIPT if self.command else Workload.BUILT_IN


def run_worker(local: WorkerOptions) -> pb.End:
    while (end := Node(local).run()).restart:
        log.warning("the run restarts", why=end.headline)
    if end.is_culprit:
        mark_faulty(end.headline)
    return end


class Node:
    def __init__(self, local: WorkerOptions) -> None:
        self._local, self._id = local, secrets.token_hex(8)
        self._inbox: SimpleQueue[pb.Message] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        hello = pb.Hello(
            protocol=PROTOCOL,
            role=local.role,
            worker=self._id,
            host=host_name(),
            workload=local.workload,
            num_nodes=local.rendezvous.nnodes,
            node=local.rendezvous.node_rank,
            **asdict(capacity()),
        )
        self._link = Link(local.endpoint, hello, Timeouts(local.wait_seconds, local.wait_seconds), self._inbox.put)

    def run(self) -> pb.End:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        log.info("connecting to the coordinator", role=self._local.role.value, address=self._local.endpoint.address)
        self._link.start()
        with ExitStack() as running:
            work: BuiltInJob | Script | None = None
            while not (message := self._inbox.get()).HasField("end"):
                if message.HasField("assignment"):
                    work = self._start(message.assignment, running)
                    self._send_when_done("exit", work.wait)
                elif message.HasField("decision") and isinstance(work, Script):
                    is_logged = message.decision.action == pb.Decision.ATTRIBUTE
                    log.info("rerunning the command up to the first mismatch", logs_operators=is_logged)
                    self._send_when_done(
                        "replayed", partial(work.rerun, message.decision, partial(setattr, self._link, "progress"))
                    )
                elif work:
                    self._link.send(message)
                else:
                    return pb.End(exit_code=EXIT_CODES[Verdict.INCONCLUSIVE], headline="INCONCLUSIVE: never joined")
        return message.end

    def _start(self, assignment: pb.Assignment, running: ExitStack) -> BuiltInJob | Script:
        local = self._local
        # The coordinator's own deadline should fall first, since it can say who stalled.
        timeouts = Timeouts(assignment.timeout_seconds + 5 * HEARTBEAT_SECONDS, assignment.reconnect_seconds)
        self._link.timeouts = timeouts
        plan = Plan(
            job=Job.model_validate_json(assignment.job).model_copy(update=local.overrides),
            role=local.role,
            paired=assignment.paired,
            workload=local.workload,
            worker=self._id,
            endpoint=local.endpoint,
            timeouts=timeouts,
            command_line=shlex.join(redact([Path(word).name for word in local.command[:1]] + list(local.command[1:]))),
            record=local.record,
            rendezvous=local.rendezvous,
            node=assignment.node,
            checkpoints=Path(assignment.checkpoints),
            resume_step=assignment.resume_step,
            resume_digests=tuple(assignment.resume_digests),
        )
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="pairing-")))
        running.callback(self._let_threads_finish)  # After their processes have ended, and before their files go.
        if local.command:
            log.info("starting the command", mode=plan.job.mode.value, trackers=trackers_turned_off())
            return Script(plan, local.command, scratch, running, self._link.send)
        log.info("starting ranks", mode=plan.job.mode.value, ranks=plan.job.num_ranks)
        return BuiltInJob(plan, scratch, running)

    def _send_when_done(self, body: str, work: Callable[[], Any]) -> None:
        self._threads.append(
            threading.Thread(target=lambda: self._link.send(pb.Message(**{body: work()})), daemon=True)
        )
        self._threads[-1].start()

    def _let_threads_finish(self) -> None:
        for thread in self._threads:
            thread.join(_FINISHING_SECONDS)

    def _on_signal(self, number: int, _frame: object) -> None:
        detail = f"was stopped by {signal.Signals(number).name}"
        self._inbox.put(pb.Message(exit=pb.Exit(failure=Failure.KILLED, detail=detail, was_asked_to_stop=True)))


def mark_faulty(headline: str) -> None:
    """The fleet hooks under deploy/ read this mark. Only an operator removes it."""
    folder = Path(os.environ.get("PAIRING_STATE_DIR", "/var/lib/pairing"))
    if not folder.is_dir():  # The hooks are not installed on this node.
        return
    try:
        with (folder / "faulty").open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%dT%H:%MZ', time.gmtime())} {' '.join(headline.split())}\n")
    except OSError as error:
        log.warning("cannot mark this node as faulty", folder=str(folder), why=error.strerror)
