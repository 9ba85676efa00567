"""Measures how a wrong tensor differs from the right one, element by element."""

import math

import torch
from torch import Tensor

from pairing.probe.tensors import as_integers, dtype_name

SAMPLE_SIZE = 64
# Any two positions share a period. Eight random ones share one less than 1% of the time.
_FEWEST_FOR_A_PERIOD = 8


class TensorDiff:
    """The elements whose bits differ. Each figure is computed only when it is asked for."""

    def __init__(self, reference: Tensor, suspect: Tensor) -> None:
        self._row = reference.shape[-1] if reference.ndim > 1 else 1
        reference, suspect = reference.cpu().reshape(-1), suspect.cpu().reshape(-1)
        self.dtype = dtype_name(reference)
        self.size = reference.numel()
        self.positions = (as_integers(reference) != as_integers(suspect)).nonzero().view(-1)
        self.elements = self.positions.numel()
        self._right, self._wrong = reference[self.positions], suspect[self.positions]
        self._error = (self._wrong.double() - self._right.double()).abs()
        self._finite = self._error.isfinite()

    def severity(self) -> float | None:
        """The mean of |y' - y| / |y|, over the elements where both are finite and y is not 0."""
        counted = self._finite & (self._right != 0)
        return (self._error / self._right.double().abs())[counted].mean().item() if counted.any() else None

    def squared_error(self) -> float:
        return self._error.square().sum().item()

    def describe(self) -> dict[str, object]:
        """The fields of a `Difference`."""
        # A zeroed value says nothing about single bits, so it stays out of their histogram.
        zeroed = (as_integers(self._wrong) == 0) & (self._right != 0)
        right, wrong = as_integers(self._right[~zeroed]), as_integers(self._wrong[~zeroed])
        return {
            "dtype": self.dtype,
            "size": self.size,
            "elements": self.elements,
            "severity": self.severity(),
            "largest": self._error.max().item() if self.elements else 0.0,
            "from_zero": int((self._finite & (self._right == 0)).sum()),
            "non_finite": int((~self._finite).sum()),
            "zeroed": int(zeroed.sum()),
            "bits_set": _count_bits(wrong & ~right),
            "bits_cleared": _count_bits(right & ~wrong),
            "period": self._period(),
        }

    def sample(self) -> dict[str, Tensor]:
        """The first few wrong elements: their positions, and each side's values and bits."""
        sample = {"positions": self.positions[:SAMPLE_SIZE].clone()}
        for side, values in (("reference", self._right[:SAMPLE_SIZE]), ("suspect", self._wrong[:SAMPLE_SIZE])):
            bits = [each % (1 << 8 * values.element_size()) for each in as_integers(values).tolist()]
            sample |= {
                side: values.to(torch.float64, copy=True),
                f"{side}_bits": torch.tensor(bits, dtype=torch.uint64),
            }
        return sample

    def _period(self) -> int | None:
        """The greatest common divisor of the gaps between positions, if that is above 1.

        Elements of one column are whole rows apart. That follows from the shape, and says nothing about the hardware.
        """
        if self.elements < _FEWEST_FOR_A_PERIOD:
            return None
        period = math.gcd(*self.positions.diff().unique().tolist())
        return period if period > 1 and (self._row == 1 or period % self._row) else None


def _count_bits(integers: Tensor) -> list[int]:
    """How many of the integers have each bit set, from the lowest."""
    bits_of_byte = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    columns = integers.view(torch.uint8).view(-1, integers.element_size()).unbind(1)
    counts = [(column.bincount(minlength=256)[:, None] * bits_of_byte).sum(0) for column in columns]
    return torch.cat(counts).tolist()
