"""Runs a tape three times abreast: exactly, and as two honest computations. Each starts anew at every paired probe."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairing.diff.entries import Call, Entry, Freed, Given, Operand, Probed, Skipped, Window
from pairing.diff.honest import MULTIPLIES, NO_KERNEL, Honest, name_of, taken_apart, with_noise
from pairing.diff.precision import MASKED, Precision, coarsest, is_inexact, rounded, unit_roundoff
from pairing.diff.ratio import rms
from pairing.operators import repro
from pairing.probe.tensors import dtype_name, without_repeats

_ASSUMED_ROUNDINGS = 8
_TURNS_AT_ZERO = re.compile(r"(leaky_)?relu_?|_prelu_kernel|hardtanh_?|clamp(_min)?_?|abs")
# A value may lie on the other side of zero, or of its rival, if it is within this many times its own error.
_REACH_OF_A_SIGN, _REACH_OF_A_CHOICE = 4, 8
_TRIALS_OF_A_CHOICE = 16
_HOST = torch.device("cpu")


def assumed_error(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Of an operator that cannot be run in float64."""
    return _ASSUMED_ROUNDINGS * unit_roundoff(dtype) * (values.abs() + rms(values.where(values > MASKED, 0))) / 2


class Recomputed(NamedTuple):
    """One probe's tensor."""

    probed: Probed
    truth: Tensor
    honest: list[Tensor]
    before: Tensor | None
    """What an optimizer found there."""


class _Carried(NamedTuple):
    """Into what a skipped operator wrote."""

    error: float = 0
    """Of its inputs."""
    is_rounded: bool = False


@dataclass
class _Computation:
    """The memory of one computation, in float64."""

    honest: Honest | None = None
    storages: dict[int, Tensor] = field(default_factory=dict)

    def read(self, window: Window) -> Tensor:
        return _view(self.storages[window.memory], window)

    def create(self, window: Window, values: Tensor) -> None:
        last = window.offset + sum((size - 1) * step for size, step in zip(window.shape, window.stride, strict=True))
        length = (last + 1 if all(window.shape) else 0) * (2 if window.dtype.is_complex else 1)
        self.storages[window.memory] = torch.zeros(length, dtype=_wide(window.dtype.to_real()), device=_HOST)
        self.write(window, values)

    def write(self, window: Window, values: Tensor) -> None:
        target = without_repeats(self.read(window))
        target.copy_(values.reshape(window.shape)[tuple(map(slice, target.shape))])


class Float64Run:
    """Of one step. It goes on where the stage before left off, since an update may read what the forward pass wrote."""

    def __init__(self, entries: deque[Entry], precision: Precision, tick: Callable[[], object]) -> None:
        self.wavered: set[int] = set()
        """The nodes of choices that rounding could have changed."""
        self._entries, self._precision, self._tick = entries, precision, tick
        self._truth = _Computation()
        self._fused, self._plain = (_Computation(Honest(precision, is_plain=each)) for each in (False, True))
        self._lowered: dict[int, torch.dtype] = {}
        """The storages that the other side keeps in a coarser type."""
        self._skipped: dict[int, _Carried] = {}
        self._given: dict[int, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def run(self, paired: Mapping[int, torch.dtype]) -> Iterator[Recomputed]:
        """`paired` has, by ordinal, the type in which the other side may hold each probe that both sides have."""
        while self._entries:
            self._tick()
            match entry := self._entries.popleft():
                case Given():
                    self._give(entry)
                case Call():
                    self._call(entry)
                case Skipped():
                    self._skip(entry)
                case Probed() if entry.ordinal in paired:
                    yield self._arrive(entry, paired[entry.ordinal])
                case Freed():
                    for held in (self._given, *(computation.storages for computation in self._computations)):
                        held.pop(entry.memory, None)

    @property
    def _computations(self) -> tuple[_Computation, _Computation, _Computation]:
        return self._truth, self._fused, self._plain

    def _skip(self, skipped: Skipped) -> None:
        carried = [
            _Carried(rms(self._error_at(each))) if isinstance(each, Window) else self._skipped.get(each, _Carried())
            for each in skipped.inputs
        ]
        is_rounded = not skipped.only_moves or any(each.is_rounded for each in carried)
        self._skipped |= dict.fromkeys(skipped.memories, _Carried(max(carried, default=_Carried()).error, is_rounded))

    def _give(self, given: Given) -> None:
        carried, self._given[given.memory] = self._skipped.pop(given.memory, None), given.values
        for computation in self._computations:
            values = self._constant(computation, given.values)
            if computation.honest and carried:
                dtype = coarsest(given.values.dtype, self._precision.weights) if carried.is_rounded else torch.float64
                values = self._with_assumed_error(values, dtype, carried.error)
            computation.storages[given.memory] = values

    def _constant(self, computation: _Computation, values: Tensor) -> Tensor:
        wide = values.to(_wide(values.dtype), copy=True)
        return rounded(wide, self._precision.weights) if computation.honest and self._precision.weights else wide

    def _with_assumed_error(self, values: Tensor, dtype: torch.dtype, carried: float = 0) -> Tensor:
        if not values.is_floating_point():
            return values
        return with_noise(values, assumed_error(values, dtype) + carried, self._generator)

    def _arrive(self, probed: Probed, theirs: torch.dtype) -> Recomputed:
        window, own, found = probed.window, probed.own, []
        is_coarser = own.is_floating_point() and coarsest(own.dtype, theirs) is not own.dtype
        for computation in self._computations:
            values, right = computation.read(window).clone() if window else own.to(_wide(own.dtype)), probed.right
            if computation.honest and is_coarser:
                values = rounded(values, theirs)
            if computation.honest and own.is_floating_point():
                right = rounded(right.double(), coarsest(own.dtype, theirs))
            found.append(values)
            if window:
                computation.write(window, right)
        if window and is_coarser:
            self._lowered[window.memory] = theirs
        elif window:
            self._lowered.pop(window.memory, None)
        if probed.is_made_earlier and own.is_floating_point():
            found.append(self._with_assumed_error(found[0], self._precision.arithmetic))
        before = _view(self._given[window.memory], window) if window and window.memory in self._given else None
        return Recomputed(probed, found[0], found[1:], before)

    def _call(self, call: Call) -> None:
        lowered, first = self._lowered_type(call), call.inputs[0] if call.inputs else None
        if _TURNS_AT_ZERO.fullmatch(name_of(call.operator)) and isinstance(first, Window):
            self._waver_at_zero(first)
        wavering = self._waver_in_choice(call) if call.choices else call.choices
        for computation in self._computations:
            results = dict(enumerate(self._results(computation, call, lowered)))
            results |= wavering if computation is self._fused else call.choices
            for position, window in enumerate(call.outputs):
                if window:
                    self._store(
                        computation, window, results.get(position), lowered, position < len(call.description["writes"])
                    )
        if lowered:
            self._lowered |= {window.memory: lowered for window in call.outputs if window}

    def _store(
        self,
        computation: _Computation,
        window: Window,
        values: Tensor | None,
        lowered: torch.dtype | None,
        is_in_place: bool,
    ) -> None:
        """What could not be computed is NaN. A probe that it reaches is then seen not to be the side's own."""
        if values is None or values.numel() != math.prod(window.shape):
            values = torch.full(window.shape, math.nan, dtype=torch.float64, device=_HOST)
        values = values.to(_wide(window.dtype))
        if computation.honest and values.dtype in (torch.float64, torch.complex128):
            values = rounded(values, coarsest(self._precision.allowed(window.dtype), lowered))
        (computation.write if is_in_place else computation.create)(window, values)

    def _lowered_type(self, call: Call) -> torch.dtype | None:
        """Tables are made as this side makes them. Rotary angles in bfloat16 are a well-known bug, and no rounding."""
        types = [self._lowered.get(each.memory) for each in call.inputs if isinstance(each, Window)]
        if not call.is_table:
            types.append(self._precision.weights)
            types.append(self._precision.autocast if MULTIPLIES.fullmatch(name_of(call.operator)) else None)
        return coarsest(*types) if any(types) else None

    def _results(self, computation: _Computation, call: Call, lowered: torch.dtype | None) -> list[Tensor]:
        inputs, honest = [self._operand(computation, each) for each in call.inputs], computation.honest
        types = [self._precision.allowed(each.dtype) for each in call.outputs if each and is_inexact(each.dtype)]
        dtype, writes = coarsest(torch.float64, lowered, *types), call.description["writes"]
        if honest:
            honest.dtype = dtype
            inputs = [x if at in writes or not lowered else rounded(x, lowered) for at, x in enumerate(inputs)]
        with suppress(*NO_KERNEL):
            return _run_in_float64(call, partial(honest.run_one, call.operator) if honest else call.operator, inputs)
        results = _without_its_kernel(call, inputs)
        return [self._with_assumed_error(each, dtype) for each in results] if honest else results

    def _operand(self, computation: _Computation, operand: Operand) -> Tensor:
        return computation.read(operand) if isinstance(operand, Window) else self._constant(computation, operand)

    def _error_at(self, window: Window) -> Tensor:
        truth = self._truth.read(window)
        errors = torch.maximum(*((each.read(window) - truth).abs() for each in (self._fused, self._plain)))
        return errors.where(truth > MASKED, 0).nan_to_num(0, 0, 0)

    def _waver_at_zero(self, window: Window) -> None:
        """A ReLU's gradient is all or nothing. So one computation takes the other branch wherever rounding might."""
        truth = self._truth.read(window)
        is_near = truth.abs() < _REACH_OF_A_SIGN * self._error_at(window)
        self._fused.write(window, (-truth).where(is_near, self._fused.read(window)))

    def _waver_in_choice(self, call: Call) -> dict[int, Tensor]:
        """Other indices wherever rounding might change them, as trials with moved values show. Those break ties too."""
        inputs = [self._operand(self._truth, each) for each in call.inputs]
        if not (isinstance(scores := call.inputs[0], Window) and inputs[0].is_floating_point()):
            return call.choices
        reach = _REACH_OF_A_CHOICE * self._error_at(scores) + unit_roundoff(torch.float32) ** 2 * rms(inputs[0])
        found = dict(call.choices)
        for _ in range(_TRIALS_OF_A_CHOICE):
            moves = torch.randn(reach.shape, generator=self._generator, dtype=reach.dtype, device=_HOST)
            results = repro.run_operator(
                call.description, call.operator, [inputs[0] + reach * moves, *inputs[1:]], _HOST
            )
            found = {at: results[at].where(found[at] == chosen, found[at]) for at, chosen in call.choices.items()}
        if not all(found[at].equal(chosen) for at, chosen in call.choices.items()):
            self.wavered.add(call.node)
        return found


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _view(storage: Tensor, window: Window) -> Tensor:
    elements = storage.view(storage.dtype.to_complex()) if window.dtype.is_complex else storage
    view = elements.as_strided(window.shape, window.stride, window.offset)
    return view.conj() if window.is_conjugate else view


def _without_its_kernel(call: Call, inputs: list[Tensor]) -> list[Tensor]:
    """A GPU's own operator is taken apart, and one that takes no float64 runs as it was logged."""
    if parts := taken_apart(call.operator):
        with suppress(*NO_KERNEL):
            return _run_in_float64(call, parts, inputs)
    with suppress(*NO_KERNEL):
        narrow = [values.to(operand.dtype) for values, operand in zip(inputs, call.inputs, strict=True)]
        return [x.to(_wide(x.dtype)) for x in repro.run_operator(call.description, call.operator, narrow, _HOST)]
    return []


def _run_in_float64(call: Call, kernel: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    def by_position(**given: Any) -> Any:
        """Decompositions name their arguments as they like."""
        names = [each.name for each in call.operator._schema.arguments if not each.kwarg_only and each.name in given]
        positional = [given.pop(name) for name in names]
        return kernel(*positional, **given)

    return repro.run_operator(_in_float64(call), by_position, inputs, _HOST)


def _in_float64(call: Call) -> dict[str, Any]:
    """Casts change nothing, and what is made from nothing is made in float64."""
    arguments, result = dict(call.description["arguments"]), call.outputs[0]
    for each in call.operator._schema.arguments:
        if each.name.endswith("dtype") and result and is_inexact(result.dtype) and not call.description["writes"]:
            arguments[each.name] = {"torch": dtype_name(_wide(result.dtype))}
        elif each.name in ("half_to_float", "pin_memory") and each.name in arguments:
            arguments[each.name] = False
    return call.description | {"arguments": arguments}
