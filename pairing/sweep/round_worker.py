"""A node's rounds in a sweep. It waits for nobody, and sends one digest for each round."""

import math
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from pairing.compare.alignment import checksum_of
from pairing.compare.streams import StreamId
from pairing.errors import Failure, UsageError
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import announce
from pairing.pair.worker.link import Link, Plan
from pairing.pair.worker.node import Worker
from pairing.pair.worker.work import BuiltInWork, bytes_written, exit_of
from pairing.probe.keys import Role
from pairing.script.launch.flaws import lack_of_training
from pairing.script.launch.instruments import Faults, LaunchOptions, Limit, Pin, Pins
from pairing.script.launch.runner import CommandRunner, Outcome, finish
from pairing.store.from_streams import joined_events, last_finished_step, num_passes

_POLL_SECONDS = 0.1


def _finished(not_finite_in: int) -> pb.Exit:
    """NaNs agree bit for bit, and test next to nothing. The rounds go on, since a fault may have made them."""
    detail = f"had a loss that was not finite in round {not_finite_in:,}"
    return pb.Exit(failure=Failure.WORKLOAD, detail=detail) if not_finite_in else pb.Exit()


class BuiltInRounds(BuiltInWork):
    module = "pairing.sweep.round_rank"

    def __init__(self, plan: Plan, scratch: Path, running: ExitStack, link: Link) -> None:
        self._file, self._ranks = scratch / "rounds", running.enter_context(ExitStack())
        self._file.touch()
        super().__init__(plan, scratch, self._ranks, link)

    def wait(self) -> pb.Exit:
        """A rank first says who it is. Then it gives an empty line for each step, and its share of each round."""
        checksums, deadline, not_finite_in = defaultdict[int, list[int]](list), math.inf, 0
        with self._ranks:
            for line in self._lines():
                self._link.progress += 1
                if line.startswith("{"):
                    self._link.send(pb.Message(event=line))
                    deadline = min(deadline, time.monotonic() + (self._job.duration_seconds or math.inf))
                elif line:
                    place, checksum, is_finite = map(int, line.split())
                    not_finite_in = not_finite_in or (0 if is_finite else place)
                    checksums[place].append(checksum)
                    if len(checksums[place]) == self._job.num_ranks:
                        self._link.send(pb.Message(round=sum(checksums.pop(place)) % 2**64))
                        if time.monotonic() >= deadline:
                            return _finished(not_finite_in)
            return outcome if (outcome := super().wait()).failure else _finished(not_finite_in)

    def _lines(self) -> Iterator[str]:
        with self._file.open(encoding="utf-8") as file:
            unfinished, is_running = "", True
            while is_running:
                time.sleep(_POLL_SECONDS)
                is_running = self._child.poll() is None
                *lines, unfinished = (unfinished + file.read()).split("\n")
                yield from lines


class ScriptRounds:
    """A round is one launch. What the earlier ones wrote is hidden, so that each starts alike."""

    def __init__(self, plan: Plan, runner: CommandRunner, running: ExitStack, link: Link) -> None:
        self._plan, self._runner, self._link = plan, runner, link
        self._is_over = threading.Event()
        running.callback(self._is_over.set)

    def wait(self) -> pb.Exit:
        job = self._plan.job
        deadline, not_finite_in = time.monotonic() + (job.duration_seconds or math.inf), 0
        too_little = None
        for place in count(1):
            try:
                outcome = self._launch(place)
            except InterruptedError:
                break
            except UsageError as error:
                return pb.Exit(failure=Failure.USAGE, detail=str(error))
            for struck in outcome.strikes(job):
                self._link.send(announce(struck))
            if outcome.failure:
                return exit_of(outcome)
            if place == 1 and (problem := self._join(outcome)):
                return problem
            self._link.send(pb.Message(round=checksum_of(chain.from_iterable(outcome.streams.values()))))
            losses = (end.loss or 0 for stream in outcome.streams.values() for end in stream.step_ends())
            not_finite_in = not_finite_in or (0 if all(map(math.isfinite, losses)) else place)
            too_little = too_little or self._too_little_training(outcome)
            shutil.rmtree(outcome.folder)
            if place == job.rounds or time.monotonic() >= deadline:
                break
        if too_little and not not_finite_in:
            return pb.Exit(failure=Failure.UNTRAINED, detail=too_little)
        return _finished(not_finite_in)

    def _too_little_training(self, outcome: Outcome) -> str | None:
        asked = self._plan.job.steps or 0
        if (done := last_finished_step(outcome.streams) or num_passes(outcome.streams)) < asked:
            return f"ran the script for only {done:,} of the {asked:,} steps asked for"
        return next((f"did not train: {each.detail}" for each in lack_of_training(outcome)), None)

    def _launch(self, place: int) -> Outcome:
        job = self._plan.job
        limit, faults = Limit(job.step_limit, job.step_limit), job.faults_for(Role.SUSPECT, paired=True)
        options = LaunchOptions(limit=limit, pins=Pins([Pin.LEFTOVER]), faults=Faults(faults, job.seed, place - 1))
        options = self._runner.prepare(options)

        def tick() -> None:
            if self._is_over.is_set():
                raise InterruptedError
            self._link.progress = bytes_written(options)

        return finish(self._runner.start(options, {"PAIRING_RUN": "1"}, sys.stderr.buffer), options, tick=tick)

    def _join(self, first: Outcome) -> pb.Exit | None:
        streams = {StreamId(0, rank): stream for rank, stream in first.by_rank().items()}
        ranks, wanted = list(joined_events(Role.SUSPECT, streams)), self._plan.job.device
        if not ranks:
            return pb.Exit(failure=Failure.USAGE, detail="the command ran no torch module or optimizer")
        if wanted not in ("auto", *(kinds := sorted({each.device.kind for each in ranks}))):
            detail = f"the command computes on {kinds[0]}, not on {wanted}; to test that, pass --device {kinds[0]}"
            return pb.Exit(failure=Failure.USAGE, detail=detail)
        for joined in ranks:
            identity = joined.identity | {"--steps": str(self._plan.job.step_limit)}
            environment = joined.environment | {"command": self._plan.command_label}
            self._link.send(announce(joined.model_copy(update={"identity": identity, "environment": environment})))
        return None


class SweepWorker(Worker):
    built_in_work, script_work = BuiltInRounds, ScriptRounds

    def _be_paired(self, pairing: pb.Pairing) -> None:
        """It is then the worker of an ordinary pair. The verdict and the mark are left to the sweep, while it lives."""
        endpoint, wait = replace(self._local.endpoint, pairing=pairing.number), self._link.timeouts.broken
        local = replace(self._local, role=Role(pairing.role), endpoint=endpoint, wait_seconds=wait)
        paired = Worker(local, self._runner)
        if (end := paired.run()).is_culprit:
            self._end_if_lost = end
        self._handle_signals()
        if paired._stop:
            self._inbox.put(paired._stop)
