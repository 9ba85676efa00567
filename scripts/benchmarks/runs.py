"""What the benchmarks share: their settings, the job that they time, and the rows that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

from scripts.benchmarks.turns import PAIRING, Contender

Ratio = tuple[str, str, Sequence[float]]
"""What was divided by what, its target, and its value in each round."""


@dataclass(frozen=True)
class Settings:
    device: str
    rounds: int

    @property
    def is_on_the_cpu(self) -> bool:
        return self.device == "cpu"

    def contender(self, *commands: Sequence[str]) -> Contender:
        """Other devices do their work outside the main thread."""
        return Contender(*commands, swaps_cores=self.is_on_the_cpu)

    def small(self, command: str, *more: str) -> tuple[str, ...]:
        """A command line that trains `small` until it is stopped."""
        job = "--model", "small", "--seq-len", "256", "--duration", "1h", "--device", self.device
        return *PAIRING, command, "--out", "{out}", *job, *more
