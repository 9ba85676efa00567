"""Compares activation checkpointing's second forward pass with its first, which the job has already paid for."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pairing.probe.callers import innermost_line, users_line
from pairing.probe.digest import Digests
from pairing.probe.parts import tensors_in
from pairing.probe.tensors import unobserved
from pairing.sampling.stopwatch import Reading, Stopwatch
from pairing.script.hooks.recomputation import Marked, digest_of_saved

_TIMES_TO_BE_SOFTWARE = 3


class RecomputeCheck:
    """After a difference it looks again at once. Only software makes the same tensor differ each time."""

    def __init__(
        self,
        digests: Digests,
        stopwatch: Stopwatch,
        report: Callable[[int, str, bool], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """`report` is given the step, the line, and whether it differed there every time."""
        self._digests, self._stopwatch, self._report, self._on_error = digests, stopwatch, report, on_error
        self.is_on = self.is_muted = False
        self.runs = self.wrong = 0
        self._readings: list[Reading] = []
        self._num_compared = 0
        self._first_unequal: tuple[str, int] | None = None
        self._streak: list[tuple[int, tuple[str, int]]] = []

    @property
    def is_urgent(self) -> bool:
        return bool(self._streak)

    def mark(self, value: object, block: object = None) -> Marked | None:
        # A batch norm saves its running statistics, which each pass moves on.
        if not self.is_on or (isinstance(value, Tensor) and value.ndim < 2) or not (tensors := tensors_in(value)):
            return None
        try:
            stop = self._stopwatch.start(tensors[0].device)
            with unobserved():
                marked = (
                    users_line() or innermost_line(tuple(torch.__path__)) or "",
                    digest_of_saved(self._digests, value),
                )
                self._digests.launch()
            self._readings.append(stop())
        except Exception as error:
            self._on_error(error)
            return None
        return marked

    def compare(self, first: Marked, again: Marked) -> None:
        def note(position: int) -> None:
            if not self._first_unequal and int(first[1]) != int(again[1]):
                self._first_unequal = first[0], position

        self._num_compared += 1
        self._digests.then(partial(note, self._num_compared))

    def finish(self, step: int) -> float:
        """Once the device has been waited for. Returns the seconds that it took."""
        seconds, unequal = sum(each() for each in self._readings), self._first_unequal
        self.runs, self.wrong = self.runs + bool(self._num_compared), self.wrong + bool(unequal)
        if unequal and all(place == unequal for _, place in self._streak):
            self._streak.append((step, unequal))
        elif self.is_on:
            self.flush()
        if len(self._streak) == _TIMES_TO_BE_SOFTWARE:
            self.is_muted = True
            self.flush()
        self.is_on, self._readings, self._num_compared, self._first_unequal = False, [], 0, None
        return seconds

    def flush(self) -> None:
        if self._streak:
            (step, (line, _)), self._streak = self._streak[0], []
            self._report(step, line, self.is_muted)
