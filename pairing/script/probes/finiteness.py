"""Looks for a script's first step with finite gradients. NaNs agree bit for bit, and test next to nothing."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from pairing.compare.streams import Ending
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import CallKind, Context, Phase, ProbeKey
from pairing.script.probes.observer import Observer, Parameters
from pairing.script.probes.step_clock import StepClock

_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_OF_GRADIENTS = (Phase.GRADIENT, Phase.REDUCED)


class Finiteness(Observer):
    """It costs nothing once one step has had them. All its figures arrive with the digests."""

    def __init__(self, clock: StepClock, digests: Digests) -> None:
        self._clock, self._digests, self._is_settled = clock, digests, False
        self._first: ProbeKey | None = None
        self._first_of_the_pass: ProbeKey | None = None
        self._is_finite: dict[Phase, bool] = {}
        """Of the gradients since the last pass or step."""

    def after_backward(self) -> None:
        self._end_soon(Phase.GRADIENT, counts=not self._clock.has_optimizer)

    def before_update(self, optimizer: Optimizer, parameters: Parameters) -> None:
        self._end_soon(Phase.REDUCED, counts=True)

    def after_step(self, step: int) -> None:
        if self._is_settled:
            self.phases = ()

    def amend(self, ending: Ending) -> Ending:
        return ending if self._is_settled or not self._first else replace(ending, not_finite=str(self._first))

    def on_probe(self, key: ProbeKey, tensor: Tensor, context: Context, digest: Digest) -> None:
        if self._is_settled or context.call is not CallKind.TRAINING:
            return
        if key.phase in (Phase.INIT, Phase.UPDATE) or tensor.dtype not in _TYPES or not tensor.numel():
            return
        may_be_a_mask = key.phase in (Phase.INPUT, Phase.FORWARD) and key.site != "loss"  # Masks hold -inf.
        highest = self._digests.number(tensor.max() if may_be_a_mask else torch.maximum(tensor.max(), -tensor.min()))
        self._digests.then(lambda: self._add(key, highest() < math.inf))

    def _end_soon(self, phase: Phase, *, counts: bool) -> None:
        """The gradients that count are those that are applied."""
        if not self._is_settled:
            self._digests.then(partial(self._end, phase, counts))

    def _add(self, key: ProbeKey, is_finite: bool) -> None:
        if not is_finite:
            self._first_of_the_pass = self._first_of_the_pass or key
        if key.phase in _OF_GRADIENTS:
            self._is_finite[key.phase] = self._is_finite.get(key.phase, True) and is_finite

    def _end(self, phase: Phase, counts: bool) -> None:
        is_finite, first, self._first_of_the_pass = self._is_finite.pop(phase, None), self._first_of_the_pass, None
        self._is_settled |= bool(counts and is_finite)
        # While a scaler skips updates the step stays the same, and its last try owes the least to the scale.
        is_a_retry = first and self._first and phase is Phase.GRADIENT and first.step == self._first.step
        if is_finite is False and (is_a_retry or not self._first):
            self._first = first
