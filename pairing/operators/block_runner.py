"""Runs a logged block again from its inputs, with no model, autograd or collective around it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pairing.operators import repro
from pairing.operators.blocks import Block
from pairing.operators.bound import BoundOperator, conditions_here
from pairing.operators.description import ComparedOutput, OperatorCall, TensorLayout
from pairing.operators.logged import Kind, Operator, View
from pairing.operators.operator_log import digest_in_memory_order
from pairing.probe.tensors import without_repeats

_ATTEMPTS_AT_INPUTS = 20


@dataclass(frozen=True)
class BlockRunner:
    block: Block
    inputs: Mapping[int, Tensor]
    """By memory, as bytes on the host."""

    @property
    def device_kind(self) -> str:
        return self.block.target.device

    @property
    def flags(self) -> dict[str, Any]:
        return next((each.flags for each in reversed(self.block.operators) if each.kind is Kind.COMPUTE), {})

    def on(self, device: torch.device) -> Callable[[], Iterator[list[Tensor]]]:
        """Each run gives each operator's outputs, before the next operator can change them."""
        return _Memory(self, device).run

    def isolate(self, position: int, device: torch.device) -> BoundOperator:
        """The operator at a position, with the inputs that the log has for it, if this device can compute those."""
        operator, memory = self.block.operators[position], _Memory(self, device)
        for _ in range(_ATTEMPTS_AT_INPUTS):
            inputs = memory.run_up_to(position)
            pairs = zip(operator.inputs, inputs, strict=True)
            if all(view.digest in (0, digest_in_memory_order(tensor)) for view, tensor in pairs):
                break
        values = [without_repeats(each).to("cpu", copy=True) for each in inputs]
        # What it only overwrites is old memory, which is nobody's business.
        values = [each if view.digest else each.zero_() for view, each in zip(operator.inputs, values, strict=True)]
        kind = next((view.device for view in operator.outputs if view.device != "cpu"), "cpu")
        description = OperatorCall(
            **operator._asdict()
            | {
                "inputs": list(map(TensorLayout.of, operator.inputs)),
                "outputs": _outputs(operator, memory.run_one(operator, inputs)),
                "device": kind,
            },
            **conditions_here(repro.device_of(kind, device)),
        )
        return BoundOperator(description, values)


def _outputs(operator: Operator, results: list[Tensor]) -> list[ComparedOutput]:
    return [
        ComparedOutput(position=position, unpadded=view.shape if view.shape != list(result.shape) else None)
        for position, (view, result) in enumerate(zip(operator.outputs, results, strict=False))
        if view.digest
    ]


class _Memory:
    """The block's storages on one device."""

    def __init__(self, runner: BlockRunner, device: torch.device) -> None:
        self._operators, self._device = runner.block.operators, device
        computing = [each for each in self._operators if each.kind is Kind.COMPUTE]
        self._kernels = {each.name: repro.find_operator(each.name) for each in computing}
        self._written = {each.inputs[position].memory for each in computing for position in each.writes}
        self._starts = {memory: each.start for memory, each in runner.block.inputs.items()}
        self._inputs = {
            memory: runner.inputs[memory].to(repro.device_of(each.device, device), copy=True)
            for memory, each in runner.block.inputs.items()
        }
        self._storages: dict[int, Tensor] = {}

    def run(self, stop: int | None = None) -> Iterator[list[Tensor]]:
        self._storages = {name: each.clone() if name in self._written else each for name, each in self._inputs.items()}
        for operator in self._operators[:stop]:
            if operator.kind is Kind.COMPUTE:
                results = self.run_one(operator, list(map(self._tensor, operator.inputs)))
                sizes = zip(operator.outputs, results, strict=False)
                if any(view.digest and each.numel() < math.prod(view.shape) for view, each in sizes):
                    return  # A shape that depends on values has changed, so the rest of the log does not fit.
                yield [self._tensor(view) for view in operator.outputs if view.digest]

    def run_up_to(self, position: int) -> list[Tensor]:
        """Returns that operator's inputs."""
        for _ in self.run(stop=position):
            pass
        return list(map(self._tensor, self._operators[position].inputs))

    def run_one(self, operator: Operator, inputs: list[Tensor]) -> list[Tensor]:
        results = repro.run_operator(operator._asdict(), self._kernels[operator.name], inputs, self._device)
        for view, result in list(zip(operator.outputs, results, strict=False))[len(operator.writes) :]:
            # A deterministic kernel may lay its result out otherwise than the logged one.
            if list(result.shape) == view.shape and list(result.stride()) != view.stride:
                result = result.new_empty_strided(view.shape, view.stride).copy_(result)
            self._storages[view.memory] = result
        return results

    def _tensor(self, view: View) -> Tensor:
        dtype, base = repro.decode({"torch": view.dtype}, (), self._device), self._storages[view.memory]
        if base.dtype != dtype:
            base = self._storages[view.memory] = base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
        return base.as_strided(
            view.shape, view.stride, view.offset - self._starts.get(view.memory, 0) // view.item_bytes
        )
