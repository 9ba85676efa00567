"""`pairing worker`: joins the coordinator, runs this node's ranks, and reports how they ended."""

import os
import platform
import secrets
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import structlog

from pairing.job.keys import Role
from pairing.job.options import Job
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.wire import HEARTBEAT_SECONDS, PROTOCOL
from pairing.results.events import Failure
from pairing.results.verdict import EXIT_CODES, Verdict
from pairing.worker.child import Child, describe_exit
from pairing.worker.link import Dial, Link, Patience
from pairing.worker.plan import EXIT_FILE, PLAN_FILE, Plan

log = structlog.get_logger()


class Node:
    def __init__(self, role: Role, dial: Dial, wait_seconds: float, overrides: dict[str, object]) -> None:
        """`overrides` are the job's options that may differ by node, such as where its data lies."""
        self._role, self._dial, self._overrides = role, dial, overrides
        self._id = secrets.token_hex(8)
        self._inbox: SimpleQueue[pb.Message] = SimpleQueue()
        hello = pb.Hello(protocol=PROTOCOL, role=role, worker=self._id, host=platform.node())
        self._link = Link(dial, hello, Patience(wait_seconds, wait_seconds), self._inbox.put)

    def run(self) -> pb.End:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        log.info("dialling the coordinator", role=self._role.value, address=self._dial.address)
        self._link.start()
        with ExitStack() as running:
            has_joined = False
            while not (message := self._inbox.get()).HasField("end"):
                if message.HasField("assignment"):
                    has_joined = True
                    self._start(message.assignment, running)
                elif message.HasField("exit"):
                    if not has_joined:
                        return pb.End(
                            exit_code=EXIT_CODES[Verdict.INCONCLUSIVE],
                            headline="INCONCLUSIVE: stopped before joining a run",
                        )
                    self._link.send(message)
        return message.end

    def _start(self, assignment: pb.Assignment, running: ExitStack) -> None:
        # The coordinator's own deadline should fall first, since it can say who stalled.
        patience = Patience(assignment.timeout_seconds + 5 * HEARTBEAT_SECONDS, assignment.reconnect_seconds)
        self._link.patience = patience
        plan = Plan(
            job=Job.model_validate_json(assignment.job).model_copy(update=self._overrides),
            role=self._role,
            paired=assignment.paired,
            worker=self._id,
            dial=self._dial,
            patience=patience,
        )
        log.info("starting ranks", mode=plan.job.mode.value, ranks=plan.job.num_ranks)
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="pairing-")))
        (scratch / PLAN_FILE).write_text(plan.model_dump_json())
        command = [sys.executable, "-P", "-m", "pairing.worker.launcher", str(scratch)]
        child = running.enter_context(Child(command, _rank_environment(plan.job), sys.stderr.buffer))
        threading.Thread(target=self._await_exit, args=(child, scratch / EXIT_FILE), daemon=True).start()

    def _await_exit(self, child: Child, exit_file: Path) -> None:
        code = child.wait()
        if code == 0:
            outcome = pb.Exit.FromString(exit_file.read_bytes())
        elif code < 0:
            outcome = pb.Exit(failure=Failure.KILLED, detail=describe_exit(code))
        else:
            outcome = pb.Exit(failure=Failure.WORKLOAD, detail=f"failed to start: {child.tail.splitlines()[-1]}")
        self._inbox.put(pb.Message(exit=outcome))

    def _on_signal(self, number: int, _frame: object) -> None:
        detail = f"was stopped by {signal.Signals(number).name}"
        self._inbox.put(pb.Message(exit=pb.Exit(failure=Failure.KILLED, detail=detail)))


def _rank_environment(job: Job) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Left alone, glibc hands large tensors back to the kernel, and every step faults them in again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
    return defaults | dict(os.environ) | {"OMP_NUM_THREADS": str(job.threads), "MKL_NUM_THREADS": str(job.threads)}
