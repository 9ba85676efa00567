"""What the benchmarks share: their settings, the job that they time, and the rows that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

from scripts.benchmarks.turns import PAIRING

Ratio = tuple[str, str, Sequence[float]]
"""What was divided by what, its target, and its value in each round."""


@dataclass(frozen=True)
class Settings:
    device: str
    rounds: int

    def small(self, command: str, *more: str) -> tuple[str, ...]:
        """A command line that trains `small` until it is stopped."""
        job = "--model", "small", "--seq-len", "256", "--duration", "1h", "--device", self.device
        return *PAIRING, command, "--out", "{out}", *job, *more
