"""What a guard is, and what it may ask of the training that it guards."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from pairing.probe.tap import Tap
from pairing.workload.mesh import Mesh
from pairing.workload.trainer import Gradients


class Trainable(Protocol):
    """The built-in job, or a user's own loop."""

    mesh: Mesh
    loss_scale: float

    def compute(self, step: int, tap: Tap) -> Gradients: ...

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None: ...

    def learning_rate(self, step: int) -> float: ...

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        """This rank's share of Adam's first and second status, for each parameter."""

    def snapshot(self) -> Any: ...

    def restore(self, snapshot: Any) -> None: ...


class Guard(Tap):
    """A step may be attempted several times. A guard learns from it only in `accept`, so a replay leaves no trace."""

    name: ClassVar[str]
    looks_back: ClassVar[bool] = False
    """What it sees may come from the step before, so its alarm replays both."""
    skips: ClassVar[bool] = False
    """If its alarm repeats, the batch is skipped."""

    is_proof: ClassVar[bool] = False
    """No data can cause its alarm, so one that repeats is a repeatable fault."""

    def begin(self, trainable: Trainable, step: int) -> None:
        """Before each attempt."""

    def after_compute(self, trainable: Trainable, step: int, gradients: Gradients) -> bool:
        """Whether to raise the alarm."""
        return False

    def after_apply(self, trainable: Trainable, step: int) -> bool:
        """The same, for a guard that looks back."""
        return False

    def accept(self) -> None:
        """The latest attempt stands."""
