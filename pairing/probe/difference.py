"""Measures how a wrong tensor differs from the right one, element by element."""

import math

import torch
from torch import Tensor

from pairing.probe.tensors import as_integers, dtype_name, flattened

SAMPLE_SIZE = 64
# Any two positions share a period. Eight random ones share one less than 1% of the time.
_FEWEST_FOR_A_PERIOD = 8
# Taken at a time, so that the temporaries stay in the cache.
_ELEMENTS = 1 << 15


class TensorDiff:
    """The elements whose bits differ, added up over the parts of a tensor. Its memory does not grow with them."""

    def __init__(self, like: Tensor, *, is_described: bool = True) -> None:
        """Only one that `is_described` has more than `elements`, `non_finite`, `severity` and `squared_error`."""
        self.dtype, self.size, self.elements, self.squared_error = dtype_name(like), like.numel(), 0, 0.0
        self._row, self._is_described = like.shape[-1] if like.ndim > 1 else 1, is_described
        self._relative_errors, self._num_relative = 0.0, 0
        self._largest, self._period, self._first_position = 0.0, 0, 0
        self._counts = dict.fromkeys(("from_zero", "zeroed"), 0)
        self.non_finite = 0
        self._bits = torch.zeros(2, 8 * like.element_size(), dtype=torch.int64, device="cpu")
        self._samples: list[tuple[Tensor, Tensor, Tensor]] = []

    @classmethod
    def between(cls, reference: Tensor, suspect: Tensor) -> "TensorDiff":
        (diff := cls(reference)).add(0, flattened(reference.cpu()), flattened(suspect.cpu()))
        return diff

    def add(self, start: int, reference: Tensor, suspect: Tensor) -> None:
        """Flat parts on the host."""
        for right, wrong in zip(reference.split(_ELEMENTS), suspect.split(_ELEMENTS), strict=True):
            flipped = as_integers(right) ^ as_integers(wrong)
            count = int(flipped.count_nonzero())
            if count and (self._is_described or not self._add_all(right, wrong, count)):
                positions = flipped.nonzero().view(-1)
                self._add_each(positions + start, right.index_select(0, positions), wrong.index_select(0, positions))
            start += len(right)

    def severity(self) -> float | None:
        """The mean of |y' - y| / |y|, over the elements where both are finite and y is not 0."""
        return self._relative_errors / self._num_relative if self._num_relative else None

    def describe(self) -> dict[str, object]:
        """The fields of a `Difference`."""
        # Elements of one column are whole rows apart. That follows from the shape, and says nothing about the hardware.
        is_periodic = self.elements >= _FEWEST_FOR_A_PERIOD and self._period > 1
        return self._counts | {
            "dtype": self.dtype,
            "size": self.size,
            "elements": self.elements,
            "non_finite": self.non_finite,
            "severity": self.severity(),
            "largest": self._largest,
            "bits_set": self._bits[0].tolist(),
            "bits_cleared": self._bits[1].tolist(),
            "period": self._period if is_periodic and (self._row == 1 or self._period % self._row) else None,
        }

    def sample(self) -> dict[str, Tensor]:
        """The first few wrong elements: their positions, and each side's values and bits."""
        none = [(torch.empty(0, dtype=torch.int64, device="cpu"),) * 3]
        positions, *sides = (torch.cat(each)[:SAMPLE_SIZE].clone() for each in zip(*self._samples or none, strict=True))
        sample = {"positions": positions}
        for side, values in zip(("reference", "suspect"), sides, strict=True):
            bits = [each % (1 << 8 * values.element_size()) for each in as_integers(values).tolist()]
            sample[side] = values.to(torch.float64, copy=True)
            sample[f"{side}_bits"] = torch.tensor(bits, dtype=torch.uint64, device="cpu")
        return sample

    def _add_all(self, right: Tensor, wrong: Tensor, count: int) -> bool:
        """Equal elements add nothing to these sums. So none need be picked out, unless one is 0 or not finite."""
        error = wrong.to(torch.float64, copy=True).sub_(wide := right.double())
        squares, relative = float(error.dot(error)), float(error.div_(wide).abs_().sum())
        if is_finite := math.isfinite(relative):
            self._add_sums(count, squares, relative, count)
        return is_finite

    def _add_each(self, positions: Tensor, right: Tensor, wrong: Tensor) -> None:
        error = (wrong.double() - (wide := right.double())).abs_()
        is_finite, is_zero = error < math.inf, wide == 0
        counted = is_finite & ~is_zero
        relative = float((error / wide.abs()).where(counted, 0).sum())
        self.non_finite += len(positions) - int(is_finite.count_nonzero())
        if self._is_described:
            if self.elements < SAMPLE_SIZE:
                self._samples.append((positions[:SAMPLE_SIZE], right[:SAMPLE_SIZE], wrong[:SAMPLE_SIZE]))
            self._add_period(positions)
            self._largest = max(self._largest, float(error.max()), key=lambda each: (math.isnan(each), each))
            # A zeroed value says nothing about single bits, so it stays out of their histogram.
            ours, theirs = as_integers(wrong), as_integers(right)
            zeroed = (ours == 0) & ~is_zero
            self._bits += torch.stack([_count_bits(ours & ~theirs), _count_bits((theirs & ~ours) * ~zeroed)])
            for name, found in zip(self._counts, (is_finite & is_zero, zeroed), strict=True):
                self._counts[name] += int(found.count_nonzero())
        self._add_sums(len(positions), float(error.dot(error)), relative, int(counted.count_nonzero()))

    def _add_sums(self, count: int, squares: float, relative: float, num_relative: int) -> None:
        self.elements, self.squared_error = self.elements + count, self.squared_error + squares
        self._relative_errors, self._num_relative = self._relative_errors + relative, self._num_relative + num_relative

    def _add_period(self, positions: Tensor) -> None:
        """The greatest common divisor of the gaps between positions."""
        if not self.elements:
            self._first_position = int(positions[0])
        if self._period != 1:
            self._period = math.gcd(self._period, *(positions - self._first_position).tolist())


def _count_bits(integers: Tensor) -> Tensor:
    """How many of the integers have each bit set, from the lowest."""
    bits_of_byte = (torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu")) & 1
    columns = integers.view(torch.uint8).view(-1, integers.element_size()).unbind(1)
    return torch.cat([column.bincount(minlength=256) @ bits_of_byte for column in columns])
