"""A run's figures over its steps, in a fixed number of buckets however long it runs.

A bucket keeps the worst of its steps and never their mean, so one lone mismatch or spike stays visible.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from pairing.compare.tallies import total_of
from pairing.probe.keys import Phase
from pairing.store.events import Step

NUM_BUCKETS = 256
MAX_LAYERS = 128
"""Deeper layers are counted with the last of these."""
Cell = tuple[int, Phase, int | None, int]
"""A rank, phase and layer, and how many mismatches began there."""


class Series:
    def __init__(self) -> None:
        self.width = 1
        """Steps in a bucket."""
        self.num_buckets = 0
        self.lines: dict[str, list[float | None]] = defaultdict(lambda: [None] * NUM_BUCKETS)
        # By rank and phase: [row, bucket]. Row 0 is for sites in no layer.
        self.heat: dict[tuple[int, Phase], np.ndarray[tuple[int, ...], np.dtype[np.int64]]] = defaultdict(
            lambda: np.zeros((MAX_LAYERS + 1, NUM_BUCKETS), dtype=np.int64)
        )

    def add(self, step: Step, origins: Iterable[Cell], frequency: float | None) -> None:
        while step.step >= self.width * NUM_BUCKETS:
            self._halve()
        bucket = step.step // self.width
        self.num_buckets = max(bucket + 1, self.num_buckets)
        figures: dict[str, float | None] = {f"{role}_loss": loss for role, loss in step.losses.items()}
        figures |= {"noise_to_signal": step.noise_to_signal, "drift": step.drift}
        if step.mismatched:
            figures |= {"frequency": frequency, "severity": _severity_of(step)}
        for name, value in figures.items():
            if value is not None:
                self.lines[name][bucket] = _worst(self.lines[name][bucket], value)
        self.mark(step.step, origins)

    def mark(self, step: int, origins: Iterable[Cell]) -> None:
        """For a step that has been added."""
        bucket = step // self.width
        for rank, phase, layer, count in origins:
            self.heat[rank, phase][0 if layer is None else min(layer + 1, MAX_LAYERS), bucket] += count

    def _halve(self) -> None:
        self.width, self.num_buckets = 2 * self.width, (self.num_buckets + 1) // 2
        half = NUM_BUCKETS // 2
        for line in self.lines.values():
            line[:] = [*map(_worst, line[::2], line[1::2]), *[None] * half]
        for counts in self.heat.values():
            counts[:, :half], counts[:, half:] = counts[:, ::2] + counts[:, 1::2], 0


def _severity_of(step: Step) -> float | None:
    """Infinite if a wrong element is not finite, or if those of a tally have no relative error at all."""
    is_unbounded = step.non_finite or any(each.elements and each.severity is None for each in step.mismatched)
    return math.inf if is_unbounded else total_of(step.mismatched).severity


def _worst(kept: float | None, new: float | None) -> float | None:
    """A NaN is kept as infinity."""
    if new is None or (kept is not None and new <= kept):
        return kept
    return math.inf if math.isnan(new) else new
