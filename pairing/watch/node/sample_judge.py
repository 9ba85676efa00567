"""Has the ranks' samples judged in float64, on the host and outside the job."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from pairing.attribution.requests import Parcel, Problem
from pairing.attribution.tester_process import HowToLaunch, TesterProcess
from pairing.watch.messages import CallFile

_SHARE_OF_THE_BUDGET = 0.25
"""Of one core."""
_SECONDS_AT_FULL_SPEED = 10
"""Enough to start the tester, and to judge each kernel once."""


class SampleJudge:
    def __init__(self, folder: Path, budget: float) -> None:
        self._folder, self._duty = folder, _SHARE_OF_THE_BUDGET * budget
        self._queue: SimpleQueue[tuple[CallFile, Callable[[Parcel], None]]] = SimpleQueue()
        self._tester: TesterProcess | None = None
        self._is_in_a_hurry = threading.Event()

    def add(self, sample: CallFile, launch: HowToLaunch, then: Callable[[Parcel], None]) -> None:
        """`then` is given the answer, on another thread."""
        self._queue.put((sample, then))
        if not self._tester:
            self._tester = TesterProcess(launch, on_the_host=True)
            threading.Thread(target=self._work, args=(self._tester,), daemon=True).start()

    def hurry(self) -> None:
        """The job has ended, so no core need be spared."""
        self._is_in_a_hurry.set()

    def close(self) -> None:
        if self._tester:
            self._tester.close()

    def _work(self, tester: TesterProcess) -> None:
        busy = 0.0
        while True:
            (sample, then), began = self._queue.get(), time.monotonic()
            try:
                answer = tester.ask(sample.read(self._folder, is_to_be_judged=True))
            except OSError as error:
                answer = Problem(detail=f"its file cannot be read ({error.strerror})")
            then(answer)
            if (busy := busy + (seconds := time.monotonic() - began)) > _SECONDS_AT_FULL_SPEED:
                self._is_in_a_hurry.wait(min(seconds, 1) / self._duty)
