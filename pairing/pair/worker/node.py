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
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

import structlog
from pydantic import TypeAdapter

from pairing.config.comparison import Comparison
from pairing.config.job import AnyJob, Job, as_job
from pairing.config.network import Rendezvous
from pairing.config.secrets import tag_of, without_arguments
from pairing.errors import Failure
from pairing.hardware.inventory import capacity, host_name
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import HEARTBEAT_SECONDS, PROTOCOL
from pairing.pair.worker.link import Endpoint, Link, Plan, Timeouts
from pairing.pair.worker.work import BuiltInWork, ScriptWork
from pairing.probe.keys import Role, WorkloadKind
from pairing.script.launch.runner import CommandRunner, trackers_turned_off
from pairing.text import printable
from pairing.verdict.judgement import EXIT_CODES, Verdict

log = structlog.get_logger()
_FINISHING_SECONDS = 5


class Work(Protocol):
    def wait(self) -> pb.Exit: ...


@dataclass(frozen=True)
class WorkerOptions:
    """What a worker's own command line decides."""

    role: Role | None
    """None in a sweep."""
    endpoint: Endpoint
    wait_seconds: float
    overrides: dict[str, object]
    """The job's options that may differ by node, such as where its data lies."""
    command: tuple[str, ...]
    record: Path | None
    rendezvous: Rendezvous
    part: str

    @property
    def workload(self) -> WorkloadKind:
        return WorkloadKind.SCRIPT if self.command else WorkloadKind.BUILT_IN


def run_worker(local: WorkerOptions, kind: "type[Worker]") -> pb.End:
    while (end := kind(local).run()).restart:
        log.warning("the run restarts", why=end.headline)
    if end.is_culprit:
        mark_faulty(end.headline)
    return end


class Worker:
    built_in_work: type[BuiltInWork] = BuiltInWork
    script_work: Callable[[Plan, CommandRunner, ExitStack, Link], Work] = ScriptWork

    def __init__(self, local: WorkerOptions, runner: CommandRunner | None = None) -> None:
        self._local, self._id, self._runner = local, secrets.token_hex(8), runner
        self._inbox: SimpleQueue[pb.Message] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stop: pb.Message | None = None
        self._end_if_lost = pb.End()
        hello = pb.Hello(
            protocol=PROTOCOL,
            role=local.role,
            worker=self._id,
            host=host_name(),
            workload=local.workload,
            num_nodes=local.rendezvous.nnodes,
            node=local.rendezvous.node_rank,
            part=local.part,
            program=shlex.join(without_arguments(local.command)),
            arguments_tag=tag_of(local.command, local.endpoint.security.token()),
            **asdict(capacity()),
        )
        self._link = Link(local.endpoint, hello, Timeouts(local.wait_seconds, local.wait_seconds), self._inbox.put)

    def run(self) -> pb.End:
        self._handle_signals()
        role, address = self._local.role or "node", self._local.endpoint.address
        log.info("connecting to the coordinator", role=str(role), address=address)
        self._link.start()
        with ExitStack() as running:
            work: Work | None = None
            while not (message := self._inbox.get()).HasField("end"):
                if message.HasField("assignment"):
                    work = self._start(message.assignment, running)
                    self._send_when_done("exit", work.wait)
                elif message.HasField("decision") and isinstance(work, ScriptWork):
                    is_logged = message.decision.action == pb.Decision.ATTRIBUTE
                    log.info("rerunning the command up to the first mismatch", logs_operators=is_logged)
                    self._send_when_done("replayed", partial(work.rerun, message.decision))
                elif message.HasField("pairing"):
                    self._be_paired(message.pairing)
                elif message.HasField("end_if_lost"):
                    self._end_if_lost = message.end_if_lost
                elif work:
                    self._link.send(message)
                else:
                    return pb.End(exit_code=EXIT_CODES[Verdict.INCONCLUSIVE], headline="INCONCLUSIVE: never joined")
        return self._end_if_lost if self._link.is_lost and self._end_if_lost.is_culprit else message.end

    def _be_paired(self, pairing: pb.Pairing) -> None:
        raise ValueError("only a sweep's node is paired")

    def _start(self, assignment: pb.Assignment, running: ExitStack) -> Work:
        local = self._local
        # The coordinator's own deadline should fall first, since it can say who stalled.
        timeouts = Timeouts(assignment.timeout_seconds + 5 * HEARTBEAT_SECONDS, assignment.reconnect_seconds)
        self._link.timeouts = timeouts
        job: Comparison = TypeAdapter(AnyJob).validate_json(assignment.job)
        plan = Plan(
            job=job.model_copy(update=local.overrides) if isinstance(job, Job) else job,
            role=local.role or Role.SUSPECT,
            paired=assignment.paired,
            workload=local.workload,
            worker=self._id,
            endpoint=local.endpoint,
            timeouts=timeouts,
            command_label=assignment.command_label,
            record=local.record,
            is_part_of_a_host=bool(local.part),
            rendezvous=local.rendezvous,
            node=assignment.node,
            checkpoints=Path(assignment.checkpoints),
            resume_step=assignment.resume_step,
            resume_digests=tuple(assignment.resume_digests),
        )
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="pairing-")))
        running.callback(self._let_threads_finish)  # After their processes have ended, and before their files go.
        doing = plan.job.mode.value if local.role else "sweep"
        if not local.command:
            log.info("starting ranks", mode=doing, ranks=as_job(plan.job).num_ranks)
            return self.built_in_work(plan, scratch, running, self._link)
        log.info("starting the command", mode=doing, trackers=trackers_turned_off())
        self._runner = self._runner or CommandRunner(local.command, scratch)
        return self.script_work(plan, self._runner, running, self._link)

    def _send_when_done(self, body: str, work: Callable[[], Any]) -> None:
        thread = threading.Thread(target=lambda: self._link.send(pb.Message(**{body: work()})), daemon=True)
        self._threads.append(thread)
        thread.start()

    def _let_threads_finish(self) -> None:
        for thread in self._threads:
            thread.join(_FINISHING_SECONDS)

    def _handle_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        detail = f"was stopped by {signal.Signals(number).name}"
        self._stop = pb.Message(exit=pb.Exit(failure=Failure.KILLED, detail=detail, was_asked_to_stop=True))
        self._inbox.put(self._stop)


def mark_faulty(headline: str) -> None:
    """The fleet hooks under deploy/ read this mark. Only an operator removes it."""
    folder = Path(os.environ.get("PAIRING_STATE_DIR", "/var/lib/pairing"))
    if not folder.is_dir():  # The hooks are not installed on this node.
        return
    try:
        with (folder / "faulty").open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%dT%H:%MZ', time.gmtime())} {printable(' '.join(headline.split()))}\n")
    except OSError as error:
        log.warning("cannot mark this node as faulty", folder=str(folder), why=error.strerror)
