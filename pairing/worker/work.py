"""The two kinds of work that a node does: the built-in job, and a user's command.

The processes of each start at once, and end when the `running` stack closes.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

from pairing.attach.findings import Launch, as_rerun, lack_of_training, unequal_buffers, unequal_parameters
from pairing.attach.launcher import CommandRunner, Outcome, finish
from pairing.attach.options import AttachOptions, Compiled, Pin
from pairing.attribution.replay import Attempt, Replay
from pairing.compare.mismatch import Record
from pairing.compare.operators import target_file
from pairing.compare.saves import Saved
from pairing.compare.streams import Save
from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit, launcher_command, rank_environment
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.wire import announce, ordinals_on, to_message
from pairing.store.from_streams import backward_passes, coverage
from pairing.worker.link import EXIT_FILE, PLAN_FILE, Link, Plan

# Of each rank. Reading all of a long soak would take minutes.
_MOST_PROBES_READ = 200_000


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
    def __init__(self, plan: Plan, runner: CommandRunner, running: ExitStack, link: Link) -> None:
        """The `runner` may have launched the command before, in a sweep. What it wrote then is hidden."""
        self._runner, self._running = runner, running
        self._plan, self._role, self._link = plan, plan.role, link
        self._variables = {"PAIRING_RUN": "1" if plan.role is Role.REFERENCE else "2"}
        faults, has_limit = plan.job.faults_for(plan.role, paired=True), bool(plan.job.step_limit or plan.job.duration)
        self._options = self._runner.prepare(
            AttachOptions(
                paired=True,
                has_limit=has_limit,
                max_passes=plan.job.step_limit,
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
        can_rerun_alone = self._plan.rendezvous.nnodes == 1 and not outcome.leftovers
        for message in report_on(outcome, self._role, self._launch if can_rerun_alone else None):
            self._link.send(message)
        return pb.Exit()

    def rerun(self, order: pb.Decision) -> pb.Replayed:
        return rerun(self._outcome, self._options, order, self._role, self._launch)

    def _launch(self, options: AttachOptions) -> Outcome:
        options = self._runner.prepare(options)
        return finish(
            self._start(options), options, tick=lambda: setattr(self._link, "progress", bytes_written(options))
        )

    def _start(self, options: AttachOptions) -> Child:
        if options.connects:
            Path(options.folder, PLAN_FILE).write_text(self._plan.model_dump_json())
        return self._running.enter_context(self._runner.start(options, self._variables, sys.stderr.buffer))


def report_on(outcome: Outcome, role: Role, launch: Launch | None) -> Iterator[pb.Message]:
    """What a script's streams say once it has ended. Its flaws are looked for on the healthy node alone."""
    events: list[Record] = [*backward_passes(role, outcome.streams)]
    if role is Role.REFERENCE:
        events += lack_of_training(outcome)
        events += unequal_parameters(outcome, _MOST_PROBES_READ)
        events += unequal_buffers(outcome, launch)
    elif outcome.streams:
        events.append(coverage(outcome.streams, _MOST_PROBES_READ))
    yield from map(announce, events)
    yield from (pb.Message(saved=saved.model_dump_json()) for saved in _saves_of(outcome))


def _saves_of(outcome: Outcome) -> Iterator[Saved]:
    """A file outside `{run_dir}` may be the very one that the other side is writing, so its bytes tell nothing."""
    for rank, stream in outcome.by_rank().items():
        yield from (Saved.of(rank, save) for save in stream.saves())
    for name, file in outcome.array_files().items():
        if name.startswith("{run_dir}"):
            yield Saved.of(0, Save(name, file.source, None, {f"the array of {Path(name).name}": int(file.digest, 16)}))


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
    unpaired, attempts, failures = as_rerun(options, order.step), count(1), []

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
        logged = replace(logged, reruns_a_pair=False)
        found = launch(logged)  # It is killed once it has come to the probe.
        if found.failure and not any(target_file(found.folder, rank).exists() for _, rank, *_ in targets):
            return pb.Replayed(failure=found.detail)
        return pb.Replayed(failure=launch(replace(logged, keep_block_of=str(found.folder))).detail)
    replay = Replay(first.by_rank(), order.step, ordinals_on(role, order)).run(launch_again, order.times)
    return pb.Replayed(failure=failures[0]) if failures else to_message(replay)
