"""Two things that hooks report and that are no probes: what a script saves, and a recomputation that differs."""

from dataclasses import replace
from functools import partial

from pairing.compare.streams import Ending, Save
from pairing.probe.digest import Digest, Digests
from pairing.script.probes.emitter import Emitter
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
    def __init__(self, emitter: Emitter, clock: StepClock, digests: Digests) -> None:
        self._emitter, self._clock, self._digests = emitter, clock, digests
        self._first_unequal: list[object] = []

    def compare(self, site: str, first: Digest, again: Digest) -> None:
        def note(place: list[object]) -> None:
            if not self._first_unequal and int(first) != int(again):
                self._first_unequal = place

        with self._emitter:
            self._digests.then(partial(note, [self._clock.step, self._clock.ordinal, site]))

    def amend(self, ending: Ending) -> Ending:
        return replace(ending, unrepeated_block=self._first_unequal)
