"""Notices what a job does to its weights and its optimizer between two steps, which no replay may undo."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pairing.guarded.copies import Values, optimizers_in
from pairing.probe.parts import plain_parts, tensors_in
from pairing.probe.tensors import unobserved

_FEW_ELEMENTS = 1 << 16
_SAMPLED_ELEMENTS = 64


class Versions:
    """Any write to a tensor raises its version, unless it goes through `.data`."""

    def __init__(self, parameters: Collection[Tensor], optimizer: Optimizer) -> None:
        self._weights = {each: each._version for each in parameters}
        self._rest = (
            len(optimizer.param_groups),
            [each.requires_grad for each in parameters],
            [(id(each), each._version) for state in _states_of(optimizer) for each in tensors_in([*state.values()])],
        )

    def writes_since(self, earlier: "Versions") -> Values | None:
        """What a replay must write again, as after a clamp of one weight. None if that is too much to keep."""
        written = [each for each, version in self._weights.items() if earlier._weights.get(each) != version]
        is_little = self._rest == earlier._rest and sum(each.numel() for each in written) <= _FEW_ELEMENTS
        return Values(written, "cpu") if is_little else None


def sample_of_state(optimizer: Optimizer) -> dict[str, Tensor]:
    """The start of each tensor. A replay that differs there has missed a write, and made no error of its own."""
    with unobserved():
        tensors = (each for state in _states_of(optimizer) for each in tensors_in([*state.values()]))
        parts = (part for each in tensors for part in plain_parts(each) if part.ndim and part.is_contiguous())
        return {f"optimizer state {number}": part.view(-1)[:_SAMPLED_ELEMENTS] for number, part in enumerate(parts)}


def _states_of(optimizer: Optimizer) -> Iterator[dict[str, Any]]:
    return (state for each in optimizers_in(optimizer) for state in each.state.values() if isinstance(state, dict))
