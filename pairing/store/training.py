"""What counts as a loss spike."""

import math
from collections.abc import Sequence
from statistics import median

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
