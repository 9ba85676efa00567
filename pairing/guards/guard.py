"""What a guard is."""

from typing import ClassVar

from pairing.probe.tap import Tap
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients


class Guard(Tap):
    """A step may be attempted several times. A guard learns from it only in `accept`, so a replay leaves no trace."""

    name: ClassVar[str]
    looks_back: ClassVar[bool] = False
    """What it sees may come from the step before, so its alarm replays both."""
    skips: ClassVar[bool] = False
    """If its alarm repeats, the batch is skipped."""

    is_proof: ClassVar[bool] = False
    """No data can cause its alarm, so one that repeats is a repeatable fault."""

    def begin(self, trainer: Trainable, step: int) -> None:
        """Before each attempt."""

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        """Whether to raise the alarm."""
        return False

    def after_apply(self, trainer: Trainable, step: int) -> bool:
        """The same, for a guard that looks back."""
        return False

    def accept(self) -> None:
        """The latest attempt stands."""
