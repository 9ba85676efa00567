"""Two things that hooks report and that are no probes: what a script saves, and a recomputation that differs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from pairing.compare.streams import Ending, Save
from pairing.probe.digest import Digests
from pairing.script.hooks.recomputation import Marked, digest_of_saved
from pairing.script.probes.emitter import Emitter
from pairing.script.probes.module_calls import Calls
from pairing.script.probes.names import Names
from pairing.script.probes.observer import Observer
from pairing.script.probes.step_clock import StepClock

_MOST_EARLY_SAVES = 100


class Saves(Observer):
    def __init__(self, emitter: Emitter) -> None:
        self._emitter, self._early, self._is_over = emitter, list[Save](), False

    def add(self, save: Save) -> None:
        with self._emitter:
            if self._emitter.sink and not self._is_over:
                self._emitter.sink.stream.add_save(save)
            elif len(self._early) < _MOST_EARLY_SAVES:
                self._early.append(save)

    def on_open(self) -> None:
        while self._early:
            self.add(self._early.pop(0))

    def amend(self, ending: Ending) -> Ending:
        self._is_over = True
        return ending


class Recomputations(Observer):
    def __init__(
        self,
        emitter: Emitter,
        clock: StepClock,
        digests: Digests,
        names: Names,
        calls: Calls,
        is_on: Callable[[], bool],
    ) -> None:
        self._emitter, self._clock, self._digests = emitter, clock, digests
        self._names, self._calls, self._is_on = names, calls, is_on
        self._first_unequal: list[object] = []

    def mark(self, value: object, block: object = None) -> Marked | None:
        if not self._is_on() or (block is None and isinstance(value, Tensor) and self._is_a_statistic(value)):
            return None
        owner = getattr(block, "__self__", block)
        site = (self._names.of(owner) if isinstance(owner, nn.Module) else None) or self._calls.site
        with self._emitter:
            return site or "checkpoint", digest_of_saved(self._digests, value)

    def compare(self, first: Marked, again: Marked) -> None:
        def note(place: list[object]) -> None:
            if not self._first_unequal and int(first[1]) != int(again[1]):
                self._first_unequal = place

        with self._emitter:
            self._digests.then(partial(note, [self._clock.step, self._clock.ordinal, first[0]]))

    def _is_a_statistic(self, tensor: Tensor) -> bool:
        """Batch norm saves its running statistics, which each pass moves on and its gradients do not use."""
        module = self._calls.innermost and self._calls.innermost.module
        return isinstance(module, _NormBase) and tensor.data_ptr() in map(Tensor.data_ptr, module.buffers())

    def amend(self, ending: Ending) -> Ending:
        return replace(ending, unrepeated_block=self._first_unequal)
