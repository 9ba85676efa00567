"""Copies of what a step changes, to be put back before it is computed again."""

import copy
import math
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from pairing.hardware.gpus import gpu_module
from pairing.probe.parts import overwrite, plain_parts, tensors_in
from pairing.probe.tensors import unobserved


class Values:
    """Of some tensors: of a DTensor, this rank's part. They go back in place, where FSDP and compiled code look."""

    def __init__(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        self._tensors = list(tensors)
        with unobserved():
            self._copies = [part.to(device or part.device, copy=True) for part in self._parts()]

    def put_back(self) -> None:
        with unobserved():
            for part, values in zip(self._parts(), self._copies, strict=True):
                if part.shape == values.shape:
                    overwrite(part, values)
                else:
                    part.data = values.to(part.device, copy=True)

    def are_finite(self) -> bool:
        return is_finite(self._copies)

    def _parts(self) -> list[Tensor]:
        return [part for each in self._tensors for part in plain_parts(each)]


class Buffers:
    """A forward pass writes to them, as BatchNorm's does, or replaces them."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [(module._buffers, dict(module._buffers)) for module in model.modules() if module._buffers]
        self._values = Values(model.buffers())

    def put_back(self) -> None:
        for table, entries in self._tables:
            table.update(entries)
        self._values.put_back()


class Generators:
    """The global ones, which dropout and most augmentation draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._python, self._numpy = device, random.getstate(), np.random.get_state(legacy=False)
        self._cpu = torch.get_rng_state()
        self._gpu = None if device.type == "cpu" else gpu_module().get_rng_state(device)

    def put_back(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            gpu_module().set_rng_state(self._gpu, self._device)


class Settings:
    """An optimizer's, which a schedule changes between steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._groups = optimizer, list(map(_settings_of, optimizer.param_groups))
        self._values = Values(tensors_in(self._groups))

    def put_back(self) -> None:
        for group, settings in zip(self._optimizer.param_groups, self._groups, strict=True):
            group.update(settings)
        self._values.put_back()


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class Snapshot:
    """All that an update changes, in the host's memory."""

    def __init__(self, optimizer: Optimizer, scaler: GradScaler | None, buffers: Buffers) -> None:
        self._scaler, self._buffers = scaler, buffers
        self._states = [(each, _state_of(each.state)) for each in optimizers_in(optimizer)]
        trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        self._values = Values(
            [*trained, *(x for _, state in self._states for x in tensors_in([*state.values()]))], "cpu"
        )
        self._scale, self.is_finite = scaler.state_dict() if scaler else {}, self._values.are_finite

    def put_back(self) -> None:
        for optimizer, state in self._states:
            optimizer.state.clear()
            optimizer.state.update(_state_of(state))
        self._values.put_back()
        self._buffers.put_back()
        if self._scaler:
            self._scaler.load_state_dict(self._scale)


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """With those that it wraps, as ZeroRedundancyOptimizer does, if they have a state of their own."""
    inner = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
    return [optimizer, *(each for each in inner if each.state is not optimizer.state)]


def _state_of(state: dict[Tensor, Any]) -> dict[Tensor, Any]:
    """With the same tensors."""
    return {parameter: copy.copy(entries) for parameter, entries in state.items()}


def is_finite(value: object) -> bool:
    """Masks hold minus infinity on purpose."""
    with unobserved():
        parts = (part for each in tensors_in(value) for part in plain_parts(each))
        live = (each for each in parts if each.is_floating_point() and each.numel() and each.untyped_storage().nbytes())
        return all(each.max().item() < math.inf for each in live)
