"""What only `check` and `verify` store."""

import math
from typing import Literal

from pairing.probe.keys import Role
from pairing.record import Fact


class ResumedFrom(Fact):
    """A verified script began with the trace's weights of this step."""

    event: Literal["resumed-from"] = "resumed-from"
    step: int
    passes: int = 0
    """The backward passes of the next step that the trace had done too."""


class OddRun(Fact):
    """Of a trace and the run that differs from it, the one that no rerun agrees with."""

    event: Literal["odd-run"] = "odd-run"
    role: Role
    reruns: int
    is_sudden: bool
    """The same site agreed in an earlier step, and nothing points to the software."""
    is_a_sighting: bool
    """Nor would another setting or state explain it, so it goes on the device's record."""


class LossGap(Fact):
    """A trace has no values but its losses. This is the widest gap, from the first mismatch on."""

    event: Literal["loss-gap"] = "loss-gap"
    step: int
    losses: dict[Role, float]

    @property
    def width(self) -> float:
        gap = abs(self.losses[Role.SUSPECT] - self.losses[Role.REFERENCE])
        return math.inf if math.isnan(gap) else gap
