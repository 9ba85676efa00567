"""What a guard is, and what it needs of the training that it guards."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from pairing.probe.collectives import Group
from pairing.probe.loop import Gradients, Trainable
from pairing.probe.tap import Tap


class Guardable(Trainable, Protocol):
    """Its `compute` changes nothing, and its `apply` commits."""

    group: Group
    """The ranks that agree on an alarm, and replay together."""
    world: Group
    """The ranks that train the model, over which its losses and squares add up."""
    replicas: Group
    """The data-parallel group."""
    loss_scale: float
    """A guard may set it. It is divided out of the gradients again."""

    def learning_rate(self, step: int) -> float: ...

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        """This rank's share of Adam's first and second moment, for each parameter."""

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

    def begin(self, trainer: Guardable, step: int) -> None:
        """Before each attempt."""

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        """Whether to raise the alarm."""
        return False

    def after_apply(self, trainer: Guardable, step: int) -> bool:
        """The same, for a guard that looks back."""
        return False

    def accept(self) -> None:
        """The latest attempt stands."""
