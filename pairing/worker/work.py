"""The two kinds of work that a node does: the built-in job, and a user's command.

The processes of each start at once, and end when the `running` stack closes.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

from pairing.attach.launcher import CommandRunner, Outcome, finish
from pairing.attach.options import AttachOptions, Compiled, Pin
from pairing.attribution.replay import Attempt, Replay
from pairing.compare.operators import target_file
from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit, launcher_command, rank_environment
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.wire import announce, ordinals_on, to_message
from pairing.store.from_streams import backward_passes, coverage, replica_warnings
from pairing.worker.link import EXIT_FILE, PLAN_FILE, Deliver, Plan

# Of each rank. Reading all of a long soak would take minutes.
_PROBES_FOR_COVERAGE = 200_000


class BuiltInJob:
    def __init__(self, plan: Plan, scratch: Path, running: ExitStack) -> None:
        self._scratch = scratch
        (scratch / PLAN_FILE).write_text(plan.model_dump_json())
        command = launcher_command("pairing.worker.rank", scratch)
        self._child = running.enter_context(
            Child(command, rank_environment(plan.job.threads, plan.rendezvous.nnodes), sys.stderr.buffer)
        )

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def wait(self) -> pb.Exit:
        if (code := self._child.wait()) == 0:
            return pb.Exit.FromString((self._scratch / EXIT_FILE).read_bytes())
        if code < 0:
            return pb.Exit(failure=Failure.KILLED, detail=describe_exit(code))
        self._child.kill()
        return pb.Exit(failure=Failure.WORKLOAD, detail="failed to start", output=self._child.tail)


class Script:
    def __init__(self, plan: Plan, runner: CommandRunner, running: ExitStack, send: Deliver) -> None:
        """The `runner` may have launched the command before, in a sweep. What it wrote then is hidden."""
        self._runner, self._running = runner, running
        self._plan, self._role, self._send = plan, plan.role, send
        self._variables = {"PAIRING_RUN": "1" if plan.role is Role.REFERENCE else "2"}
        faults, has_limit = plan.job.faults_for(plan.role, paired=True), bool(plan.job.steps or plan.job.duration)
        self._options = self._runner.prepare(
            AttachOptions(
                paired=True,
                has_limit=has_limit,
                max_passes=plan.job.steps,
                inject=faults,
                seed=plan.job.seed,
                pins=[Pin.LEFTOVER] if runner.has_launched else [],
            )
        )
        self._child = self._start(self._options)

    def wait(self) -> pb.Exit:
        self._outcome = outcome = finish(self._child, self._options)
        if outcome.failure:
            return exit_of(outcome)
        if self._role is Role.SUSPECT and outcome.streams:
            self._send(announce(coverage(outcome.streams, _PROBES_FOR_COVERAGE)))
        warnings = replica_warnings(outcome.streams, _PROBES_FOR_COVERAGE) if self._role is Role.REFERENCE else ()
        for event in (*backward_passes(self._role, outcome.streams), *warnings):
            self._send(announce(event))
        return pb.Exit()

    def rerun(self, order: pb.Decision, show_progress: Callable[[int], None]) -> pb.Replayed:
        def launch(options: AttachOptions) -> Outcome:
            options = self._runner.prepare(options)
            return finish(self._start(options), options, tick=lambda: show_progress(bytes_written(options)))

        return rerun(self._outcome, self._options, order, self._role, launch)

    def _start(self, options: AttachOptions) -> Child:
        if options.connects:
            Path(options.folder, PLAN_FILE).write_text(self._plan.model_dump_json())
        return self._running.enter_context(self._runner.start(options, self._variables, sys.stderr.buffer))


def exit_of(outcome: Outcome) -> pb.Exit:
    return pb.Exit(**{name: getattr(outcome, name) for name in ("failure", "detail", "output", "was_asked_to_stop")})


def bytes_written(options: AttachOptions) -> int:
    """The progress of a launch that has no link."""
    return sum(map(os.path.getsize, Path(options.folder).glob("*.jsonl")))


def rerun(
    first: Outcome, options: AttachOptions, order: pb.Decision, role: Role, launch: Callable[[AttachOptions], Outcome]
) -> pb.Replayed:
    """A script cannot replay a step, so it is launched again up to the first mismatch.

    Attribution takes two more launches. One finds the block, and the other keeps its inputs and stays to be asked.
    """
    # What the first launch wrote is hidden, so that a script that resumes starts where it did then.
    unpaired = replace(options, paired=False, stop_after=order.step, pins=[Pin.LEFTOVER])
    attempts, failures = count(1), []

    def launch_again() -> Attempt | None:
        again = launch(replace(unpaired, attempt=next(attempts)))
        if again.failure or again.streams.keys() != first.streams.keys():
            failures.append(again.detail or "ran other processes than its first launch")
        return None if failures else again.by_rank()

    if first.leftovers:  # It read files that have changed since, so no rerun can start as it did.
        return pb.Replayed(failure="" if order.action == order.REPLAY else "was left out, since its files have changed")
    if order.action == order.ATTRIBUTE:
        targets = [[0, rank, order.step, ordinal] for rank, ordinal in ordinals_on(role, order).items()]
        logged = replace(unpaired, trace_to=targets, attempt=order.times, compiled=Compiled.EAGER_FROM_OUTSIDE)
        found = launch(logged)  # It is killed once it has come to the probe.
        if found.failure and not any(target_file(found.folder, rank).exists() for _, rank, *_ in targets):
            return pb.Replayed(failure=found.detail)
        return pb.Replayed(failure=launch(replace(logged, keep_block_of=str(found.folder))).detail)
    replay = Replay(first.by_rank(), order.step, ordinals_on(role, order)).run(launch_again, order.times)
    return pb.Replayed(failure=failures[0]) if failures else to_message(replay)
