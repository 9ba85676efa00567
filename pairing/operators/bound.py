"""One operator with its inputs: as it was called, or with smaller or random inputs in their place."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from pairing.hardware.environment import GPU_KERNEL_VARIABLES, KERNEL_VARIABLES
from pairing.operators import repro
from pairing.operators.description import OperatorCall, TensorLayout

_TAKE_ANY_SIZE = re.compile(
    r"(add|badd)?b?mm|sum|mean|logsumexp|_(log_)?softmax(_backward_data)?|_foreach_\w+|_fused_adamw?_"
    r"|(silu|gelu|tanh|sigmoid|threshold)_backward|_to_copy"
)


def to_safetensors(prefix: str, tensors: Iterable[Tensor]) -> bytes:
    copies = (each.to("cpu", copy=True, memory_format=torch.contiguous_format) for each in tensors)
    return save({f"{prefix}{number}": each for number, each in enumerate(copies)})


def from_safetensors(prefix: str, data: bytes) -> list[Tensor]:
    named = load(data)
    return [named[f"{prefix}{number}"] for number in range(len(named))]


def conditions_here(device: torch.device) -> dict[str, Any]:
    """The fields of an `OperatorCall` that say what chose its kernel."""
    names = KERNEL_VARIABLES if device.type == "cpu" else GPU_KERNEL_VARIABLES
    return {
        "environment": repro.environment_of(device),
        "variables": {name: os.environ.get(name, "") for name in names},
    }


def may_be_offsets(tensor: Tensor) -> bool:
    """Such as where each sequence of a packed batch begins. Kernels trust those to rise from 0."""
    is_integer = not tensor.is_floating_point() and tensor.dtype is not torch.bool
    return (
        is_integer
        and tensor.ndim == 1
        and len(tensor) > 1
        and not tensor[0]
        and bool((np.diff(tensor.numpy()) >= 0).all())
    )


@dataclass(frozen=True)
class BoundOperator:
    description: OperatorCall
    values: Sequence[Tensor]
    """Of its inputs, on the host and without repeats."""

    @classmethod
    def here(cls, fields: dict[str, Any], values: Sequence[Tensor], device: torch.device) -> "BoundOperator":
        """From a saved call that draws nothing."""
        return cls(OperatorCall(**fields, generator="", **conditions_here(device)), values)

    @property
    def device_kind(self) -> str:
        return self.description.device

    @property
    def flags(self) -> dict[str, Any]:
        return self.description.flags

    def on(self, device: torch.device) -> Callable[[], list[list[Tensor]]]:
        run = repro.bind(self.description.model_dump(), self.values, device)
        return lambda: [run()]

    def shrunk(self, longest: int) -> "BoundOperator":
        """Dimensions that were equal stay so. Other kernels may trust their sizes, and read outside smaller tensors."""
        operator = repro.find_operator(self.description.name)
        if torch.Tag.pointwise not in operator.tags and not _TAKE_ANY_SIZE.fullmatch(operator.overloadpacket.__name__):
            raise ValueError("it may not take other sizes")
        if all(size <= longest for layout in self.description.inputs for size in layout.shape):
            raise ValueError("its tensors are no larger than that")
        layouts = [_shrunk(layout, longest) for layout in self.description.inputs]
        values = [each[(slice(longest),) * each.ndim] for each in self.values]
        return BoundOperator(self.description.model_copy(update={"inputs": layouts}), values)

    def randomized(self) -> "BoundOperator":
        generator = np.random.default_rng(0)
        return BoundOperator(self.description, [_like(each, generator) for each in self.values])


def _shrunk(layout: TensorLayout, longest: int) -> TensorLayout:
    """Dense, with its dimensions in the same order in memory."""
    shape, stride, step = [min(size, longest) for size in layout.shape], list(layout.stride), 1
    for dimension in sorted(range(len(shape)), key=lambda each: (layout.stride[each], -each)):
        if stride[dimension]:
            stride[dimension], step = step, step * max(shape[dimension], 1)
    return layout.model_copy(update={"shape": shape, "stride": stride})


def _like(real: Tensor, generator: np.random.Generator) -> Tensor:
    """Faults depend on the range of the values. So it has the real ones' mean and spread, each to one digit."""
    values = real.double().numpy()
    if not (finite := values[np.isfinite(values)]).size:
        return real
    if real.is_floating_point():
        mean, spread = (float(f"{figure:.0e}") for figure in (finite.mean(), finite.std()))
        drawn: Any = generator.normal(mean, spread, real.shape)
        drawn = np.abs(drawn) if finite.min() >= 0 else drawn
    else:  # They may be indices or offsets, which must stay valid.
        drawn = generator.integers(min(0, int(finite.max())), int(finite.max()) + 1, real.shape)
        if may_be_offsets(real):
            drawn.sort()
            drawn[[0, -1]] = finite[[0, -1]]
    return torch.from_numpy(np.asarray(drawn)).to(real.dtype)
