"""The two kinds of work that a node does: the built-in job, and a user's command."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Protocol

from pairing.attach.launcher import CommandRunner, Outcome, finish
from pairing.attach.options import AttachOptions
from pairing.attribution.replay import rerun
from pairing.config.options import Job
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit
from pairing.protocol import pairing_pb2 as pb
from pairing.store.events import Failure
from pairing.store.from_streams import coverage
from pairing.worker.plan import EXIT_FILE, PLAN_FILE, Plan

# Of each rank. Reading all of a long soak would take minutes.
_PROBES_FOR_COVERAGE = 200_000


class Work(Protocol):
    """Its processes start at once, and end when the `running` stack closes."""

    def wait(self) -> pb.Exit: ...


class BuiltInJob:
    def __init__(self, plan: Plan, scratch: Path, running: ExitStack) -> None:
        self._scratch = scratch
        (scratch / PLAN_FILE).write_text(plan.model_dump_json())
        command = [sys.executable, "-P", "-m", "pairing.worker.launcher", str(scratch)]
        self._child = running.enter_context(
            Child(command, rank_environment(plan.job, plan.rendezvous.nnodes), sys.stderr.buffer)
        )

    def wait(self) -> pb.Exit:
        if (code := self._child.wait()) == 0:
            return pb.Exit.FromString((self._scratch / EXIT_FILE).read_bytes())
        if code < 0:
            return pb.Exit(failure=Failure.KILLED, detail=describe_exit(code))
        self._child.kill()
        return pb.Exit(failure=Failure.WORKLOAD, detail="failed to start", output=self._child.tail)


class Script:
    def __init__(self, plan: Plan, command: tuple[str, ...], scratch: Path, running: ExitStack) -> None:
        self._runner, self._running = CommandRunner(command, scratch), running
        self._role = plan.role
        self._variables = {"PAIRING_RUN": "1" if plan.role is Role.REFERENCE else "2"}
        faults, has_limit = plan.job.faults_for(plan.role, paired=True), bool(plan.job.steps or plan.job.duration)
        self._watch = self._runner.prepare(
            AttachOptions(paired=True, has_limit=has_limit, inject=faults, seed=plan.job.seed)
        )
        Path(self._watch.folder, PLAN_FILE).write_text(plan.model_dump_json())
        self._child = self._start(self._watch)

    def wait(self) -> pb.Exit:
        self._outcome = outcome = finish(self._child, self._watch)
        if outcome.failure:
            return pb.Exit(
                failure=outcome.failure,
                detail=outcome.detail,
                output=outcome.output,
                was_asked_to_stop=outcome.was_asked_to_stop,
            )
        if self._role is Role.SUSPECT and outcome.streams:
            return pb.Exit(covered=coverage(outcome.streams, _PROBES_FOR_COVERAGE).model_dump(exclude={"event"}))
        return pb.Exit()

    def rerun(self, order: pb.Decision, show_progress: Callable[[int], None]) -> pb.Replayed:
        def launch(watch: AttachOptions) -> Outcome:
            watch = self._runner.prepare(watch)
            streams = partial(Path(watch.folder).glob, "*.jsonl")
            return finish(self._start(watch), watch, tick=lambda: show_progress(sum(map(os.path.getsize, streams()))))

        return rerun(self._outcome, self._watch, order, launch)

    def _start(self, watch: AttachOptions) -> Child:
        return self._running.enter_context(self._runner.start(watch, self._variables, sys.stderr.buffer))


def rank_environment(job: Job, num_hosts: int = 1) -> dict[str, str]:
    defaults = {
        "TOKENIZERS_PARALLELISM": "false",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Left alone, glibc hands large tensors back to the kernel, and every step faults them in again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
    if num_hosts == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return defaults | dict(os.environ) | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(job.threads))
