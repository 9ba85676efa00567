"""Says in words how the suspect's tensor differs from the reference's."""

import math
from itertools import groupby

from torch import Tensor

from pairing.compare.criterion import BUG_RATIO, ROUNDING_RATIO
from pairing.diff.ratio import rms

# A pattern must explain the difference down to rounding, or to this share of it.
_UNEXPLAINED = 0.02
_MOVED_BY_A_REORDERING = 0.2
_FEWEST_FOR_A_FIT = 4
_MOST_RANGES = 4


def of_non_finite(reference: Tensor, suspect: Tensor) -> str:
    counts = (int((~each.isfinite()).sum()) for each in (suspect, reference))
    return "non-finite values: {:,} on the suspect and {:,} on the reference, of {:,}".format(*counts, suspect.numel())


def of_integers(reference: Tensor, suspect: Tensor) -> str:
    wrong = f"{int((reference != suspect).sum()):,} of {suspect.numel():,} values differ"
    return "; ".join(filter(None, [wrong, _Difference(reference.double(), suspect.double(), 0).pattern()]))


def of_numbers(reference: Tensor, suspect: Tensor, noise: float, step: Tensor | None) -> str:
    """`step` is what the reference's optimizer added."""
    if suspect.numel() == 1:
        right, seen = float(reference), float(suspect)
        return f"{seen:.9g} against {right:.9g}" + (f", a factor of {_figure(seen / right)}" if right else "")
    difference = _Difference(reference, suspect, noise)
    if step is not None and (factor := _Difference(step, step + suspect - reference, noise).factor()):
        return f"its step is off by {factor}"
    return difference.pattern() or difference.size()


def is_reordered(one: Tensor, other: Tensor, noise: float) -> bool:
    """Sorted, any two large samples of one distribution look alike. Their sums do not."""
    if rms(one - other) < _MOVED_BY_A_REORDERING * rms(one):
        return False
    has_equal_sum = abs(float((one - other).sum())) <= BUG_RATIO * noise * math.sqrt(one.numel())
    return has_equal_sum and rms(one.flatten().sort().values - other.flatten().sort().values) <= ROUNDING_RATIO * noise


class _Difference:
    def __init__(self, reference: Tensor, suspect: Tensor, noise: float) -> None:
        self._reference, self._suspect, self._error, self._noise = reference, suspect, suspect - reference, noise

    def pattern(self) -> str | None:
        if self._error.numel() < _FEWEST_FOR_A_FIT:
            return None
        return self.factor() or self._offset() or self._shift() or self._positions()

    def factor(self) -> str | None:
        if not (square := float(self._reference.square().sum())):
            return None
        factor = float((self._suspect * self._reference).sum()) / square
        is_constant = self._explains(self._suspect - factor * self._reference, max(1, abs(factor)))
        return f"a constant factor of {_figure(factor)}" if is_constant else None

    def size(self) -> str:
        return (
            f"spread over the tensor, by {rms(self._error):.2g} (RMS) where its values are {rms(self._reference):.2g}"
        )

    def _explains(self, rest: Tensor, scale: float = 1) -> bool:
        limit = min(ROUNDING_RATIO * self._noise * scale, rms(self._error) / 2)
        return rms(rest) <= max(limit, _UNEXPLAINED * rms(self._error))

    def _offset(self) -> str | None:
        error = self._error
        if self._explains(error - error.mean()):
            return f"a shift of every value by {float(error.mean()):.3g}"
        for dimension in dict.fromkeys((error.ndim - 1, 1) if error.ndim > 1 else ()):
            others = [each for each in range(error.ndim) if each != dimension]
            has_room = error.numel() >= _FEWEST_FOR_A_FIT * error.shape[dimension]
            if has_room and self._explains(error - error.mean(others, keepdim=True)):
                return f"a shift by one value for each index of dimension {dimension}, as from a bias"
        return None

    def _shift(self) -> str | None:
        for dimension, size in enumerate(self._error.shape):
            for ahead, (ours, theirs) in {"later": (1, 0), "earlier": (0, 1)}.items() if size > 2 else ():
                moved = self._suspect.narrow(dimension, ours, size - 1)
                if self._explains(moved - self._reference.narrow(dimension, theirs, size - 1)):
                    return f"a shift: the same values, one place {ahead} along dimension {dimension}"
        return None

    def _positions(self) -> str | None:
        """Along the dimension where the most stay right. A position that holds only zeros shows nothing."""
        found = []
        for dimension, size in enumerate(self._error.shape):
            errors, values = (
                each.movedim(dimension, 0).reshape(size, -1).square().mean(1).sqrt()
                for each in (self._error, self._reference)
            )
            is_wrong = errors > ROUNDING_RATIO * self._noise
            is_right = ~is_wrong & (values > ROUNDING_RATIO * self._noise)
            if is_wrong.any() and is_right.any() and errors[is_wrong].min() > ROUNDING_RATIO * errors[is_right].max():
                found.append((int(is_wrong.sum()) / size, dimension, is_wrong.nonzero().view(-1).tolist()))
        if not found:
            return None
        _, dimension, wrong = min(found)
        return f"some positions only: {_ranges(wrong)} along dimension {dimension} of {list(self._error.shape)}"


def _figure(factor: float) -> str:
    """With three digits of its distance from 1."""
    digits = 3 - math.floor(math.log10(abs(factor - 1))) if 0 < abs(factor - 1) < 1 else 4
    return f"{factor:.{digits}g}"


def _ranges(numbers: list[int]) -> str:
    runs = [[each for _, each in run] for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RANGES])
    return f"{listed}, … ({len(numbers):,} in all)" if runs[_MOST_RANGES:] else listed
