"""How many times larger one side's error is than that of honest computations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pairing.diff.honest import RMS_OF_A_ROUNDING
from pairing.diff.precision import unit_roundoff

# The worst of many rows is larger than their mean by chance alone.
_SLACK_OF_A_ROW = 3
# The noise of a few values is itself known only roughly.
_SLACK_OF_FEW = 2
_SHORTEST_ROW, _FEWEST_FOR_A_SLOPE = 8, 64
# Adam's 1 - 0.999 is good to this much in float32, and so is the size of its step.
_ERROR_OF_A_STEP = 2.0**-14


class Allowance(NamedTuple):
    """The truth about one tensor, and the errors of its honest computations. All are finite, and in float64."""

    truth: Tensor
    errors: Sequence[Tensor]
    dtype: torch.dtype
    """The coarsest that it may be stored in."""
    step: Tensor | None = None
    """What an optimizer has added to it."""

    @property
    def noise(self) -> float:
        return max(map(rms, (*self.errors, self._one_rounding)))

    def ratio(self, values: Tensor) -> float:
        """An RMS alone hides a bug in a few rows, and a scale that is slightly wrong."""
        error = values - self.truth
        if self.step is not None and (square := float(self.step.square().sum())):
            share = float((error * self.step).sum()) / square
            error = error - max(-_ERROR_OF_A_STEP, min(share, _ERROR_OF_A_STEP)) * self.step
        worst = max(rms(error) / self.noise, self._of_worst_row(error), self._of_slope(error))
        return worst / (1 + _SLACK_OF_FEW / math.sqrt(error.numel()))

    @property
    def _one_rounding(self) -> Tensor:
        """Denormals may be flushed to zero, except in float16."""
        limits = torch.finfo(self.dtype)
        least = limits.smallest_normal * (limits.eps if self.dtype is torch.float16 else 1)
        return RMS_OF_A_ROUNDING * unit_roundoff(self.dtype) * self.truth.abs() + max(least, 1e-150)

    def _of_worst_row(self, error: Tensor) -> float:
        if error.ndim < 2 or error.shape[-1] < _SHORTEST_ROW:
            return 0
        ours, *honest = (each.square().mean(-1).sqrt() for each in (error, *self.errors, self._one_rounding))
        return float((ours / torch.stack(honest).amax(0).clamp(min=self.noise)).max()) / _SLACK_OF_A_ROW

    def _of_slope(self, error: Tensor) -> float:
        """Errors in one row, or in one column, may have one cause, and then do not average out."""
        if error.numel() < _FEWEST_FOR_A_SLOPE or not (square := float(self.truth.square().sum())):
            return 0
        arithmetic = torch.float64 if self.dtype is torch.float64 else torch.float32
        slopes = [square * max(2 * unit_roundoff(arithmetic), unit_roundoff(self.dtype) / 32)]
        slopes.append(2 * float((self._one_rounding * self.truth).norm()))
        for each in self.errors:
            products = (each * self.truth).reshape(-1, error.shape[-1])
            slopes += [abs(float(products.sum())), *(2 * float(products.sum(axis).norm()) for axis in (0, 1))]
        return abs(float((error * self.truth).sum())) / max(slopes)


def rms(values: Tensor) -> float:
    """What is not finite counts as 0."""
    return float(values.abs().nan_to_num(0, 0, 0).square().mean().sqrt()) if values.numel() else 0
