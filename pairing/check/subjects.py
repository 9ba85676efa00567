"""What a check runs several times, and the runs that come of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.record import Event
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.launch.runner import CommandRunner, Outcome
from pairing.store.events import Failed
from pairing.store.from_streams import StreamPair, joined_events


class Subject(Protocol):
    """What is being checked: a command, or a function."""

    pins: tuple[Pin, ...]
    """What a rerun of it can hold still."""

    def run(self, number: int, attach: LaunchOptions, deadline: float | None = None) -> Outcome:
        """A rerun of run `number` sees the same `PAIRING_RUN`, and the same varied values."""


class Command:
    def __init__(self, command: Sequence[str], varied: dict[str, list[str]], scratch: Path, logs: Path) -> None:
        self.runner, self.varied, self.logs, self.num_launches = CommandRunner(command, scratch), varied, logs, 0
        is_fixed = {
            Pin.ENVIRONMENT: not varied,
            Pin.HASH: os.environ.get("PYTHONHASHSEED", "").isdecimal() and "PYTHONHASHSEED" not in varied,
        }
        self.pins = tuple(pin for pin in Pin if not is_fixed.get(pin))

    def run(self, number: int, attach: LaunchOptions, deadline: float | None = None) -> Outcome:
        turn = 0 if Pin.ENVIRONMENT in attach.pins else number - 1
        variables = {name: values[turn % len(values)] for name, values in self.varied.items()}
        variables["PAIRING_RUN"] = str(number)
        if Pin.HASH in attach.pins:
            variables["PYTHONHASHSEED"] = "0"
        if Pin.THREADS in attach.pins:
            variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        self.num_launches += 1
        with (self.logs / f"launch-{self.num_launches}.log").open("wb") as log:
            return self.runner.run(attach, variables, log, deadline)


@dataclass(frozen=True)
class Runs:
    """The first run, and the one that decides: the first that differs or fails, or else the last."""

    first: Outcome
    other: Outcome | None
    number: int

    @property
    def has_failed(self) -> bool:
        return bool(self.first.failure or not self.other or self.other.failure or not self.first.streams)

    @property
    def agree(self) -> bool:
        return not self.has_failed and not self.pair().first_divergence()

    def pair(self, last_step: int | None = None) -> StreamPair:
        other = self.other or self.first
        files, compares_saves = other.files_against(self.first.file_digests), other.options.saving.saves
        return StreamPair(self.first.streams, other.streams, last_step, 0, bool(other.failure), files, compares_saves)

    def events(self) -> list[Event]:
        if self.other is None:
            return [*joined_events(Role.REFERENCE, self.first.streams), *failures_of_first_run(self.first)]
        return [*self.pair().events(), *self.other.failed(Role.SUSPECT)]


def last_step_of(outcome: Outcome) -> int:
    return max((end.step for stream in outcome.streams.values() for end in stream.step_ends()), default=1)


def failures_of_first_run(outcome: Outcome) -> list[Failed]:
    """Its own, or else a file that `--compare` names and the command does not write, which would pass unseen."""
    missing = [name for name in outcome.options.saving.files if name not in outcome.outputs]
    if outcome.failure or not missing:
        return outcome.failed(Role.REFERENCE)
    detail = f"--compare {missing[0]}: the command did not write that file"
    detail += ", or --steps stopped it first" if outcome.options.limit.step else ""
    return [Failed(failure=Failure.USAGE, role=Role.REFERENCE, detail=detail)]


def run_until_different(subject: Subject, num_runs: int, attach: LaunchOptions) -> Runs:
    runs = Runs(subject.run(1, attach), None, 1)
    if failures_of_first_run(runs.first):
        return runs
    for number in range(2, num_runs + 1):
        if runs.other and (runs.other.failure or runs.pair().first_divergence()):
            break
        runs = Runs(runs.first, subject.run(number, attach), number)
    return runs
