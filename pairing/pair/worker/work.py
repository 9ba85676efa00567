"""The two kinds of work that a node does: the built-in job, and a user's command.

The processes of each start at once, and end when the `running` stack closes.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from pairing.compare.saved import Saved
from pairing.compare.streams import Save
from pairing.config.comparison import Mode
from pairing.config.job import as_job
from pairing.errors import Failure
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import announce, ordinals_on, to_message
from pairing.pair.worker.link import EXIT_FILE, PLAN_FILE, Link, Plan
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit, launcher_command, rank_environment
from pairing.record import Record
from pairing.script.launch.flaws import lack_of_training, unequal_buffers, unequal_parameters
from pairing.script.launch.instruments import Faults, LaunchOptions, Limit, Pin
from pairing.script.launch.relaunch import Launch, launch_for_attribution, replay_launch
from pairing.script.launch.runner import CommandRunner, Outcome, finish
from pairing.store.from_streams import backward_passes, coverage

# Of each rank. Reading all of a long soak would take minutes.
_MOST_PROBES_READ = 200_000


class BuiltInWork:
    module = "pairing.pair.worker.rank"
    """The program that launches its ranks."""

    def __init__(self, plan: Plan, scratch: Path, running: ExitStack, link: Link) -> None:
        self._job, self._scratch, self._link = as_job(plan.job), scratch, link
        (scratch / PLAN_FILE).write_text(plan.model_dump_json())
        command = launcher_command(self.module, scratch)
        environment = rank_environment(self._job.threads, plan.rendezvous.nnodes)
        self._child = running.enter_context(Child(command, environment, sys.stderr.buffer))

    def wait(self) -> pb.Exit:
        if (code := self._child.wait()) == 0:
            return pb.Exit.FromString((self._scratch / EXIT_FILE).read_bytes())
        if code < 0:
            return pb.Exit(failure=Failure.KILLED, detail=describe_exit(code))
        self._child.kill()
        return pb.Exit(failure=Failure.WORKLOAD, detail="failed to start", output=self._child.tail)


class ScriptWork:
    def __init__(self, plan: Plan, runner: CommandRunner, running: ExitStack, link: Link) -> None:
        """The `runner` may have launched the command before, in a sweep. What it wrote then is hidden."""
        self._runner, self._running = runner, running
        self._plan, self._role, self._link = plan, plan.role, link
        self._variables = {"PAIRING_RUN": "1" if plan.role is Role.REFERENCE else "2"}
        pins = [Pin.LEFTOVER] if runner.has_launched else []
        self._options = runner.prepare(paired_launch(plan).with_pins(names=pins))
        self._child = self._start(self._options)

    def wait(self) -> pb.Exit:
        self._outcome = outcome = finish(self._child, self._options)
        for struck in outcome.strikes(self._plan.job):
            self._link.send(announce(struck))
        if outcome.failure:
            return exit_of(outcome)
        can_rerun_alone = self._plan.rendezvous.nnodes == 1 and not outcome.leftovers
        for message in report_on(outcome, self._role, self._launch if can_rerun_alone else None):
            self._link.send(message)
        return pb.Exit()

    def rerun(self, order: pb.Decision) -> pb.Replayed:
        return rerun(self._outcome, order, self._role, self._launch)

    def _launch(self, options: LaunchOptions) -> Outcome:
        options = self._runner.prepare(options)
        child = self._start(options)
        return finish(child, options, tick=lambda: setattr(self._link, "progress", bytes_written(options)))

    def _start(self, options: LaunchOptions) -> Child:
        if options.connects:
            Path(options.scratch.folder, PLAN_FILE).write_text(self._plan.model_dump_json())
        return self._running.enter_context(self._runner.start(options, self._variables, sys.stderr.buffer))


def report_on(outcome: Outcome, role: Role, launch: Launch | None) -> Iterator[pb.Message]:
    """What a script's streams say once it has ended. Its flaws are looked for on the healthy node alone."""
    events: list[Record] = [*backward_passes(role, outcome.streams)]
    if role is Role.REFERENCE:
        events += lack_of_training(outcome)
    if outcome.options.is_a_diff:  # All the rest rests on equal bits.
        yield from map(announce, events)
        return
    if role is Role.REFERENCE:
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


def bytes_written(options: LaunchOptions) -> int:
    """The progress of a launch that has no link."""
    return sum(map(os.path.getsize, options.scratch.path.glob("*.jsonl")))


def rerun(first: Outcome, order: pb.Decision, role: Role, launch: Launch) -> pb.Replayed:
    if first.leftovers:  # It read files that have changed since, so no rerun can start as it did.
        return pb.Replayed(failure="" if order.action == order.REPLAY else "was left out, since its files have changed")
    relaunch = launch_for_attribution if order.action == order.ATTRIBUTE else replay_launch
    found = relaunch(first, order.step, ordinals_on(role, order), order.times, launch)
    return pb.Replayed(failure=found) if isinstance(found, str) else to_message(found)


def paired_launch(plan: Plan) -> LaunchOptions:
    job = plan.job
    return LaunchOptions(
        limit=Limit(passes=job.step_limit, is_the_coordinators=bool(job.step_limit or job.duration)),
        faults=Faults(job.faults_for(plan.role, paired=True), job.seed),
        joins_a_pair=True,
        follows_lineage=job.mode is not Mode.DIFF,
        is_a_diff=job.mode is Mode.DIFF,
    )
