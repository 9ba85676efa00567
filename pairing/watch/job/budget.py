"""How much checking a rank can afford, and in which steps it does it."""

import math

_CREDIT_AT_THE_START = 0.05
_SHORTEST_BURST_SECONDS = 0.005
_CHECKS_IN_A_BURST = 4
_LONGEST_PERIOD = 1024
_BURSTS_SAVED_UP = 3


class Budget:
    """Checks come in bursts, in the steps that are multiples of a power of two.

    Ranks wait for one another, so their checks would add up if each chose steps of its own. A burst is long enough
    for several of the costliest check, so that all ranks spend about as much in it.
    """

    def __init__(self, share: float) -> None:
        self._share, self.credit = share, _CREDIT_AT_THE_START
        self.job_seconds = self.own_seconds = 0.0
        self._step_seconds, self._period = 0.0, 1

    @property
    def burst_seconds(self) -> float:
        return self._period * self._share * self._step_seconds

    def note_step(self, seconds: float, checking: float, idling: float) -> None:
        """`seconds` is all of it. The hooks' `idling` costs no credit, or a tiny job would get no check."""
        is_the_first, of_the_job = not self.job_seconds, max(seconds - checking - idling, 0)
        self.job_seconds, self.own_seconds = self.job_seconds + of_the_job, self.own_seconds + checking + idling
        self._step_seconds += (of_the_job - self._step_seconds) / (8 if self._step_seconds else 1)
        most = max(_BURSTS_SAVED_UP * self.burst_seconds, _CREDIT_AT_THE_START)
        self.credit = min(self.credit + self._share * of_the_job - checking, most)
        if is_the_first:  # Its checks ran cold code, at a cost that was a guess. A debt would stall them for long.
            self.credit = max(self.credit, 0)

    def fit_bursts_to(self, costliest_check: float) -> None:
        wanted = max(_CHECKS_IN_A_BURST * costliest_check, _SHORTEST_BURST_SECONDS)
        steps = wanted / max(self._share * self._step_seconds, 1e-9)
        self._period = min(2 ** max(math.ceil(math.log2(steps)), 0), _LONGEST_PERIOD)

    def is_due(self, step: int) -> bool:
        return self.credit > (0 if step % self._period == 0 else 2 * self.burst_seconds)
