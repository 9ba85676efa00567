"""How the training went: its steps, their times, its losses and their spikes."""

import math
from array import array
from collections.abc import Sequence
from statistics import median

from pairing.probe.keys import Role
from pairing.record import Event
from pairing.store.diagnoses import BackwardPasses
from pairing.store.events import Finished, Resumed, Step

HISTORY = 20
_SHORTEST_HISTORY = 4


def is_spike(loss: float, earlier: Sequence[float]) -> bool:
    """Not finite, or above the recent median by both a quarter and six robust standard deviations."""
    if not math.isfinite(loss):
        return not earlier or math.isfinite(earlier[-1])  # A loss that stays NaN is one spike.
    if not earlier or loss <= earlier[-1]:
        return False
    recent = [value for value in earlier[-HISTORY:] if math.isfinite(value)]
    if len(recent) < _SHORTEST_HISTORY:
        return False
    centre = median(recent)
    if loss <= centre + 0.25 * abs(centre):
        return False
    return loss > centre + 6 * 1.4826 * median(abs(value - centre) for value in recent)


class Training:
    def __init__(self, roles: tuple[Role, ...], has_rounds: bool = False) -> None:
        self.has_rounds = has_rounds
        """Each then begins anew, so a loss that jumps is no spike."""
        self.steps = 0
        self.num_passes = 0
        """Backward passes, for a script with no optimizer."""
        self.last_step: Step | None = None
        self.losses = {role: array("d") for role in roles}
        self.spikes: dict[Role, list[int]] = {role: [] for role in roles}
        self.step_seconds = array("d")
        self.stepping_seconds = self.waiting_seconds = 0.0
        self.seconds = 0.0
        """With the time before the first step, which counts towards `--duration`."""
        self.wcnts: float | None = None
        self.last_drift: Step | None = None
        self.final_digests: dict[Role, str] = {}

    @property
    def latest_step_seconds(self) -> float:
        return self.step_seconds[-1] if self.step_seconds else 0

    def apply(self, event: Event) -> None:
        match event:
            case Step():
                self._add_step(event)
            case BackwardPasses() if not self.steps:
                self.num_passes, self.losses[event.role] = event.count, array("d", event.losses)
            case Finished():
                self.final_digests[event.role] = event.final_digest
            case Resumed():
                self.final_digests = {}

    def _add_step(self, step: Step) -> None:
        self.last_step = step
        self.seconds += step.seconds
        for role, loss in step.losses.items():
            if not self.has_rounds and is_spike(loss, self.losses[role]):
                self.spikes[role].append(step.step)
            self.losses[role].append(loss)
        if step.complete and step.step:
            self.steps = step.step
            self.step_seconds.append(step.seconds)
            self.stepping_seconds += step.seconds
            self.waiting_seconds += step.waiting_seconds
        if step.noise_to_signal is not None:
            noise = math.inf if math.isnan(step.noise_to_signal) else step.noise_to_signal
            self.wcnts = max(self.wcnts or 0.0, noise)
        if step.drift is not None:
            self.last_drift = step
