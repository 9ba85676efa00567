"""Rotates an operator's rows, or its columns, and its results back. A fault that is tied to a position then moves.

Which dimensions are rows is not known for every operator. So each plausible choice is tried, and the outputs say
which were right.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pairing.operators.bound import BoundOperator, may_be_offsets
from pairing.operators.description import Shuffled, mask_to_text
from pairing.probe.tensors import as_integers

# Odd, so that a fault in every 2nd, 4th or 16th position meets other elements.
_OFFSETS = (1, 3, 5)
_MOST_SINGLED_OUT = 6
_ROUNDINGS = 16

_Rotation = dict[int, int]
"""By input: the dimension to rotate."""


def differing(ours: Tensor, theirs: Tensor) -> str:
    return mask_to_text(as_integers(ours).numpy() != as_integers(theirs).numpy())


def shuffle(
    call: BoundOperator, device: torch.device, ours: Sequence[Tensor], theirs: Sequence[Tensor], seconds: float
) -> Iterator[tuple[str, Shuffled]]:
    deadline = time.monotonic() + seconds
    shapes = [torch.Size() if may_be_offsets(each) else each.shape for each in call.values]
    for number, rotation in enumerate(_rotations(shapes)):
        sizes = {shapes[position][dimension] for position, dimension in rotation.items()}
        if not number or time.monotonic() < deadline:
            for offset in _OFFSETS:
                values = [_roll(each, offset, rotation.get(position)) for position, each in enumerate(call.values)]
                try:
                    (outputs,) = BoundOperator(call.description, values).on(device)()
                except (RuntimeError, IndexError):  # The operator takes no such inputs.
                    break
                for index, (output, before) in enumerate(zip(outputs, ours, strict=True)):
                    for dimension in (
                        each for each, size in enumerate(before.shape) if size in sizes and output.shape == before.shape
                    ):
                        back = _roll(output.cpu(), -offset, dimension)
                        # Outputs that are all alike would come back from any rotation.
                        is_close = _is_close(back, before) and not _is_close(_roll(before, offset, dimension), before)
                        masks = {"changed": differing(back, before), "unlike_theirs": differing(back, theirs[index])}
                        yield (
                            f"{number} {offset} {index} {dimension}",
                            Shuffled(output=index, is_close=is_close, **masks),
                        )


def _rotations(shapes: list[torch.Size]) -> list[_Rotation]:
    """All inputs together, counting from the first dimension or the last; then all but one of them; then one alone."""

    def together(dimension: int) -> _Rotation:
        fitting = (position for position, shape in enumerate(shapes) if -len(shape) <= dimension < len(shape))
        return {each: dimension % len(shapes[each]) for each in fitting if shapes[each][dimension] > 1}

    most = max(map(len, shapes), default=0)
    rotations = [together(dimension) for dimension in (*range(-1, -most - 1, -1), *range(most))]
    if len(shapes) <= _MOST_SINGLED_OUT:
        rotations += [{k: v for k, v in each.items() if k != left_out} for each in rotations for left_out in each]
        rotations += [{k: v} for k, shape in enumerate(shapes) for v, size in enumerate(shape) if size > 1]
    return [each for index, each in enumerate(rotations) if each and each not in rotations[:index]]


def _roll(tensor: Tensor, offset: int, dimension: int | None) -> Tensor:
    """By NumPy, since torch's kernels are in question."""
    if dimension is None:
        return tensor
    return torch.from_numpy(np.roll(as_integers(tensor).numpy(), offset, dimension)).view(tensor.dtype)


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    one, other = ours.double().numpy(), theirs.double().numpy()
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    tolerance = _ROUNDINGS * torch.finfo(ours.dtype).eps * scale if ours.is_floating_point() else 0
    return bool(np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True))
