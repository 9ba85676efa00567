"""Times jobs against each other on a machine whose speed wanders.

All are alive at once, and each has the machine to itself for a short turn while the others are stopped. So a slow
spell falls on all alike. A job's clock runs only during its turns.

Cores wander apart too, and a pair goes at its slower side's pace. So that the sides stand for two equal nodes,
the processes that train change cores several times a turn.

On some machines a launch is now and then a tenth slower for all its life, which no number of rounds evens out.
So a job can be launched twice, and only the launch that is faster in a short trial is then timed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import numpy as np
import psutil

PAIRING = (sys.executable, "-m", "pairing")
_SWAP_SECONDS, _SWAPS_A_TURN, _TURNS_A_ROUND = 0.1, 4, 20
_WARM_UP_STEPS, _TURNS_IN_A_TRIAL = 3, 8
_NOT_TRAINING = {"coordinator", "pairing-guard", "--as-coordinator", "cat"}


def _trains(process: psutil.Process) -> bool:
    """A compiled job has workers of the compiler's as children, and a watch has testers."""

    def is_a_helper(each: psutil.Process) -> bool:
        return any("compile_worker" in word or "tester_main" in word for word in each.cmdline())

    with suppress(psutil.NoSuchProcess):
        is_a_leaf = all(map(is_a_helper, process.children()))
        return is_a_leaf and not (is_a_helper(process) or _NOT_TRAINING & set(process.cmdline()))
    return False


class Contender:
    """Commands that run together. Each `{out}` in them becomes a new run folder, whose step events are timed."""

    def __init__(self, *commands: Sequence[str], swaps_cores: bool) -> None:
        self._commands = commands
        self.twin = partial(Contender, *commands, swaps_cores=swaps_cores)
        self._cores = deque(sorted(os.sched_getaffinity(0))[:2] if swaps_cores else ())
        self._turns: list[tuple[float, float]] = []
        self.folders: list[Path] = []
        self.peak_bytes = 0
        """The most resident bytes of any one process."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
            self._log, self._processes = Path(log.name), []
            for number, command in enumerate(self._commands):
                line = [word.replace("{out}", f"{scratch}/{number}") for word in command]
                if line != list(command):
                    self.folders.append(Path(scratch, str(number)))
                self._processes.append(psutil.Popen(line, stdout=log, stderr=subprocess.STDOUT, cwd=scratch))
            try:
                yield
            finally:
                self.signal(SIGKILL)

    def steps(self, folder: Path) -> list[dict]:
        if any(process.poll() is not None for process in self._processes):
            raise SystemExit(f"a benchmark's job ended early:\n{self._log.read_text()}")
        lines = path.read_text().split("\n")[:-1] if (path := folder / "events.jsonl").exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == "step" and event["step"]]

    def has_stepped(self, count: int, since: float = 0) -> bool:
        return all(sum(step["time"] > since for step in self.steps(folder)) >= count for folder in self.folders)

    def signal(self, number: int) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def take_turn(self) -> None:
        family = self._family()
        training = list(filter(_trains, family))
        self.signal(SIGCONT)
        began = time.time()
        for _ in range(_SWAPS_A_TURN):
            self._cores.rotate()
            for process, core in zip(training, self._cores, strict=False):
                os.sched_setaffinity(process.pid, {core})  # Its main thread alone.
            time.sleep(_SWAP_SECONDS)
        self._turns.append((began, time.time()))
        self.signal(SIGSTOP)
        self.peak_bytes = max(self.peak_bytes, *(process.memory_info().rss for process in training))

    def step_seconds(self, rounds: int, turns_a_round: int, lead_in: int) -> np.ndarray:
        """The mean step of each round, by this job's own clock. A step that spans two rounds is shared out."""
        turns = np.array(self._turns)
        self._turns = []
        ends = np.cumsum(turns[:, 1] - turns[:, 0])
        clock = np.column_stack([ends - (turns[:, 1] - turns[:, 0]), ends])
        bounds = clock[lead_in::turns_a_round, 0][: rounds + 1]
        self.seconds_by_command = seconds = []
        for folder in self.folders:
            times = [step["time"] for step in self.steps(folder) if step["time"] > turns[0, 0]]
            done = np.interp(bounds, np.interp(times, turns.ravel(), clock.ravel()), range(len(times)))
            seconds.append(np.diff(bounds) / np.diff(done))
        return np.mean(seconds, axis=0)

    def _family(self) -> list[psutil.Process]:
        alive = [process for process in self._processes if process.poll() is None]
        return [member for process in alive for member in (process, *process.children(recursive=True))]


@contextmanager
def in_turns(
    contenders: dict[str, Contender], rounds: int, *, launches_twice: bool = False
) -> Iterator[dict[str, np.ndarray]]:
    """Gives each contender's step time in each round. Their run folders last until this closes.

    With `launches_twice`, a twin may take a contender's place in the dict.
    """
    with ExitStack() as stack:
        for name, contender in contenders.items():
            if launches_twice:
                contenders[name] = stack.enter_context(_faster_of(contender, contender.twin()))
            else:
                stack.enter_context(contender.running())
        yield dict(zip(contenders, _step_seconds([*contenders.values()], rounds, _TURNS_A_ROUND), strict=True))


@contextmanager
def _faster_of(*twins: Contender) -> Iterator[Contender]:
    with twins[0].running(), twins[1].running():
        seconds = _step_seconds(twins, 1, _TURNS_IN_A_TRIAL)
        twins[np.argmax(seconds)].signal(SIGKILL)
        yield twins[1 - np.argmax(seconds)]


def _step_seconds(everyone: Sequence[Contender], rounds: int, turns_a_round: int) -> list[np.ndarray]:
    """It leaves them stopped."""

    def go_round() -> None:
        for contender in everyone:
            contender.take_turn()

    def until_all_have_stepped() -> int:
        """A round must lie between two steps' ends. Returns how many turns it took for each job to end one."""
        since, count = time.time(), 0
        while not all(contender.has_stepped(1, since) for contender in everyone):
            go_round()
            count += 1
        return count

    while not all(contender.has_stepped(_WARM_UP_STEPS) for contender in everyone):
        time.sleep(1)
    for contender in everyone:
        contender.signal(SIGSTOP)
    lead_in = until_all_have_stepped()
    for _ in range(rounds * turns_a_round):
        go_round()
    until_all_have_stepped()
    return [contender.step_seconds(rounds, turns_a_round, lead_in) for contender in everyone]
