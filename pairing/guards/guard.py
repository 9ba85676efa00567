"""What a guard is, and what it needs of the training that it guards."""

import copy
from typing import Any, ClassVar, Protocol

from torch import Tensor

from pairing.probe.collectives import Group
from pairing.probe.loop import Gradients, Totals, Trainable
from pairing.probe.tap import Tap

LONGEST_LOOK_BACK = 1000
"""In steps."""


class Guardable(Trainable, Protocol):
    """Its `compute` changes nothing, and its `apply` commits."""

    group: Group
    """The ranks that agree on an alarm, and replay together."""
    world: Group
    """Those of them that train the model."""
    replicas: Group
    """Ranks that each compute the same blocks on another batch."""
    loss_scale: float
    """A guard may set it. It is divided out of the gradients again."""
    drops_overflows: bool
    """It has a GradScaler, which expects a gradient to overflow now and then."""
    was_changed: bool
    """Since the last update, and in a way that replaying the steps before would undo."""

    def totals(self, gradients: Gradients) -> Totals: ...

    def learning_rate(self, step: int) -> float: ...

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        """This rank's share of Adam's first and second moment, for each parameter."""

    def snapshot(self) -> Any: ...

    def restore(self, snapshot: Any) -> None: ...


class Guard(Tap):
    """A step may be attempted several times. A guard learns from it only in `accept`, so a replay leaves no trace."""

    name: ClassVar[str]
    looks_back: ClassVar[bool] = False
    """What it sees may come from an earlier step's update, so it needs snapshots."""
    checks_updates: ClassVar[bool] = False
    """It has an `after_apply`."""
    skips: ClassVar[bool] = False
    """If its alarm repeats, the batch is skipped."""
    is_proof: ClassVar[bool] = False
    """No data can cause its alarm, so one that repeats is a repeatable fault."""
    remembers: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold what it has learned. JSON must be able to store them."""

    def begin(self, trainer: Guardable, step: int) -> None:
        """Before each attempt."""

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        """Whether to raise the alarm."""
        return False

    def after_apply(self, trainer: Guardable, step: int) -> bool:
        """The same, once the update is made."""
        return False

    def accept(self) -> None:
        """The latest attempt stands."""

    def memory(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in self.remembers}

    def recall(self, memory: dict[str, Any]) -> None:
        vars(self).update({name: memory[name] for name in self.remembers})
