"""One call of a kernel, kept so that it can be run again, as it was or with its rows rotated, or saved."""

import random
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairing.operators.arguments import OperatorArguments
from pairing.operators.blocks import ALIGNMENT
from pairing.operators.logged import Kind, is_list_wise
from pairing.operators.operator_log import kernel_flags
from pairing.operators.overrides import Kernel
from pairing.operators.rows import Axis, free_axes
from pairing.probe.dispatch import arguments_by_name, draws
from pairing.probe.tensors import dtype_name, without_repeats

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# They add with atomics, choose an algorithm by the free memory, or wait for the device.
_UNSTEADY_ON_A_GPU = re.compile(
    r"scatter_(add|reduce)|index_(add|put|reduce|copy)|\.put|cumsum|conv|histc|median|ctc|nll_loss2d|linalg_(?!vector)"
    r"|(embedding|attention|pool|upsample|grid_sampler|pad).*backward"
)
_ELEMENTS_JUDGED, _MOST_ELEMENTS_IN_A_SAMPLE = 1 << 12, 1 << 19


class SavedCall(NamedTuple):
    description: dict[str, Any]
    """The fields of an `OperatorCall`, but for those that its tester knows."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    """As the job got them, for a sample. All are dense, and on the host once the step's digests are."""


@cache
def why_unchecked(operator: Any, device_kind: str) -> str | None:
    if operator.namespace != "aten":
        return "a custom operator"
    if _WAITS & set(operator.tags):
        return "its shapes depend on its values"
    if device_kind != "cpu" and _UNSTEADY_ON_A_GPU.search(str(operator)):
        return "it may vary on a healthy GPU"
    return None


def span_bytes(tensor: Tensor) -> int:
    last = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def num_entries(operator: Any, args: tuple[Any, ...]) -> int:
    """Of an optimizer's kernel that takes a list for each argument. 0 for any other."""
    return len(args[0]) if is_list_wise(str(operator)) else 0


def one_entry(value: Any, index: int, length: int) -> Any:
    """Of such a kernel's arguments, or of its result."""
    if not length:
        return value
    if isinstance(value, tuple):
        return tuple(one_entry(each, index, length) for each in value)
    return [value[index]] if isinstance(value, list) and len(value) == length else value


class KeptCall:
    """Make it unobserved, before the kernel runs."""

    def __init__(self, operator: Any, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self._kernel, self._arguments = operator, kernel, (args, kwargs)
        self.call = OperatorArguments(operator, args, kwargs)
        self.inputs = self.call.tensors
        self.can_repeat = self.call.kind(is_view=False) is Kind.COMPUTE and not draws(operator, args, kwargs)
        self._positions: list[int] = []

    def copy_inputs(self) -> None:
        self.inputs = [_copy_of(each) for each in self.inputs]

    def outputs_in(self, result: object, call: OperatorArguments | None = None) -> list[Tensor]:
        """Those that the kernel has written."""
        outputs = (call or self.call).results_in(result)
        self._positions = [position for position, each in enumerate(outputs) if self.call.is_written(each)]
        return [outputs[position] for position in self._positions]

    def run(self, rotation: Axis | None = None) -> tuple[Any, OperatorArguments]:
        """It writes only to fresh copies."""
        dimensions = rotation.inputs if rotation else [None] * len(self.inputs)
        tensors = [
            each if dimension is None and position not in self.call.writes else _copy_of(each, dimension)
            for position, (each, dimension) in enumerate(zip(self.inputs, dimensions, strict=True))
        ]
        args, kwargs = self._with(tensors)
        call = OperatorArguments(self.operator, args, kwargs)
        return self._kernel(*args, **kwargs), call

    def axes(self, outputs: Sequence[Tensor]) -> list[Axis]:
        """Once the inputs are copies. An `out` that the kernel had to resize has no rows to rotate."""
        if any(not self.inputs[position].numel() for position in self.call.writes):
            return []
        return free_axes(
            self.operator, arguments_by_name(self.operator, *self._with(self.inputs)), self.inputs, outputs
        )

    def whole(self) -> SavedCall:
        return self._saved(self.inputs, [], is_queued=False)

    def few_rows(self, outputs: Sequence[Tensor], axes: Sequence[Axis], rng: random.Random) -> SavedCall | None:
        """The part of the call that gave some rows of its result, as a call of its own. None if that is too large."""
        tensors, lengths = [*self.inputs, *outputs], [each.size for each in axes]

        def is_too_large() -> bool:
            return sum(each.numel() for each in tensors) > _MOST_ELEMENTS_IN_A_SAMPLE

        while (is_too_large() or tensors[len(self.inputs)].numel() > _ELEMENTS_JUDGED) and max(lengths, default=1) > 1:
            axis = axes[longest := lengths.index(max(lengths))]
            half = (lengths[longest] + 1) // 2
            start, lengths[longest] = rng.choice((0, lengths[longest] - half)), half
            tensors = [
                each if dimension is None else each.narrow(dimension, start, half)
                for each, dimension in zip(tensors, (*axis.inputs, *axis.outputs), strict=True)
            ]
        if is_too_large():
            return None
        dense = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
        return self._saved(dense[: len(self.inputs)], dense[len(self.inputs) :], is_queued=True)

    def _saved(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, is_queued: bool) -> SavedCall:
        description = {
            "name": self.call.name,
            "arguments": self.call.arguments,
            "flags": kernel_flags(),
            "inputs": list(map(_layout_of, inputs)),
            "writes": self.call.writes,
            "outputs": [{"position": position} for position in self._positions],
            "device": next((each.device.type for each in inputs if not each.is_cpu), "cpu"),
        }
        # What it only overwrites is old memory, which is nobody's business.
        values = [without_repeats(each) for each in inputs]
        values = [torch.zeros_like(each) if place in self.call.unread else each for place, each in enumerate(values)]
        on_host = [each.contiguous().to("cpu", non_blocking=is_queued) for each in (*values, *outputs)]
        return SavedCall(description, on_host[: len(inputs)], on_host[len(inputs) :])

    def _with(self, tensors: Sequence[Tensor]) -> Arguments:
        def replaced(value: Any, rest: Iterator[Tensor]) -> Any:
            if isinstance(value, list):
                return [replaced(each, rest) for each in value]
            return next(rest) if isinstance(value, Tensor) else value

        (args, kwargs), rest = self._arguments, iter(tensors)
        return tuple(replaced(each, rest) for each in args), {name: replaced(kwargs[name], rest) for name in kwargs}


def rotated(tensor: Tensor, dimension: int | None) -> Tensor:
    """By one, which is odd, so that a fault in every 2nd, 4th or 16th position meets other elements."""
    return tensor if dimension is None else tensor.roll(1, dimension)


def _offset_of(tensor: Tensor) -> int:
    return tensor.data_ptr() % ALIGNMENT // tensor.element_size()


def _copy_of(tensor: Tensor, rotated_along: int | None = None) -> Tensor:
    """With the same strides and alignment, since those choose the kernel."""
    offset = _offset_of(tensor)
    memory = tensor.new_empty(offset + span_bytes(tensor) // tensor.element_size())
    copy = memory.as_strided(tensor.shape, tensor.stride(), offset)
    without_repeats(copy).copy_(rotated(without_repeats(tensor), rotated_along))
    return copy


def _layout_of(tensor: Tensor) -> dict[str, object]:
    layout = {"shape": list(tensor.shape), "stride": list(tensor.stride()), "offset": _offset_of(tensor)}
    return layout | {"dtype": dtype_name(tensor), "device": tensor.device.type}
