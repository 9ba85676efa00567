"""Measures one tensor that both sides have against what rounding allows for it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pairing.diff import patterns
from pairing.diff.diff_events import Doubt
from pairing.diff.doubts import OVERFLOW, UNFAITHFUL
from pairing.diff.float64_run import Recomputed, assumed_error
from pairing.diff.precision import MASKED
from pairing.diff.ratio import Allowance, rms
from pairing.probe.keys import Role

# A side whose own tensor is further than this from its float64 run did something that the tape did not see.
_UNFAITHFUL = 30
# Trials may miss a few of many near ties. With no near tie, one other choice is already beyond rounding.
_SHARE_OF_TIES_MISSED, _LEAST_SLACK = 0.005, 0.05


class Measurement(NamedTuple):
    ratio: float
    pattern: Callable[[], str] = str
    noise_share: float | None = None
    """Of the tensor's size."""
    doubt: Doubt | None = None
    is_a_choice: bool = False
    """Then its ratio allows for near ties."""
    is_reordered: Callable[[], bool] = bool
    """Whether the two hold the same values in another order."""


def of_integers(tensors: Mapping[Role, Tensor], found: Recomputed, *, is_a_choice: bool) -> Measurement:
    """A choice may differ where rounding could change it. Other integers must be equal."""
    reference, suspect = (tensors[role] for role in Role)
    is_a_near_tie = torch.stack([each != found.truth for each in found.honest]).any(0)
    wrong = int(((reference != suspect) & ~is_a_near_tie).sum())
    slack = _SHARE_OF_TIES_MISSED * int(is_a_near_tie.sum()) + _LEAST_SLACK
    ratio = wrong / slack if is_a_choice or not wrong else math.inf
    return Measurement(ratio, partial(patterns.of_integers, reference, suspect), is_a_choice=is_a_choice)


def of_numbers(
    tensors: Mapping[Role, Tensor],
    taped: Role,
    found: Recomputed,
    dtype: torch.dtype,
    *,
    has_undeclared_cast: bool,
    may_overflow: bool,
) -> Measurement:
    """`found` comes from the `taped` side's operators. `dtype` is the coarsest that the tensor may be stored in."""
    wide = {role: each.double() for role, each in tensors.items()}
    reference, suspect = (wide[role] for role in Role)
    is_left_out = _is_masked(tensors[Role.REFERENCE]) & _is_masked(tensors[Role.SUSPECT])
    is_finite = reference.isfinite() & suspect.isfinite()
    is_same = (reference == suspect) | (reference.isnan() & suspect.isnan())
    if not (is_finite | is_same | is_left_out).all():
        if may_overflow and not (reference.isfinite().all() or suspect.isfinite().all()):
            return Measurement(0)  # Both will skip this step.
        pattern = partial(patterns.of_non_finite, reference, suspect)
        return Measurement(math.inf, pattern, doubt=OVERFLOW if may_overflow else None)

    def judged(values: Tensor) -> Tensor:
        return values.where(is_finite & ~is_left_out, 0)

    truth, own, other = map(judged, (found.truth, wide[taped], wide[taped.peer]))
    step = None if found.before is None else own - judged(found.before.double())
    allowance = Allowance(truth, [(judged(each) - truth).nan_to_num(0, 0, 0) for each in found.honest], dtype, step)
    own_ratio = allowance.ratio(own) if truth.isfinite().all() else math.inf
    is_faithful = own_ratio <= _UNFAITHFUL or (has_undeclared_cast and own_ratio < math.inf)
    if not is_faithful:
        allowance = Allowance(own, [assumed_error(own, dtype)], dtype, step)
    elif not has_undeclared_cast:  # Then the taped side's own result is one more honest computation.
        allowance = allowance._replace(errors=[*allowance.errors, own - truth])
    ratio = max(allowance.ratio(other), own_ratio if is_faithful and has_undeclared_cast else 0)
    its_step = None if step is None else step + judged(reference) - own
    pattern = partial(patterns.of_numbers, judged(reference), judged(suspect), allowance.noise, its_step)
    share = allowance.noise / size if (size := rms(own)) else None
    is_reordered = partial(patterns.is_reordered, own, other, allowance.noise)
    return Measurement(ratio, pattern, share, None if is_faithful else UNFAITHFUL, is_reordered=is_reordered)


def _is_masked(values: Tensor) -> Tensor:
    return values.double() <= max(MASKED, torch.finfo(values.dtype).min / 2)
