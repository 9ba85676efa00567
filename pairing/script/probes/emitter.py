"""Takes a script's probes: gives each its key, hands it to the sink and the observers, and overwrites wrong ones."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import NO_CONTEXT, Context, Phase, ProbeKey, new_tuple
from pairing.probe.parts import overwrite, plain_parts
from pairing.probe.tensors import unobserved
from pairing.script.probes.observer import Observer
from pairing.script.probes.sink import MOST_UNRESOLVED, Sink
from pairing.script.probes.step_clock import StepClock

_UNREADABLE = "tensors whose values cannot be read, as under vmap, were skipped"


class Emitter:
    """Enter it to use it. It then admits one thread at a time, unobserved by torch.

    On the way out it launches its digests, before the script can write to their tensors.
    """

    def __init__(
        self, clock: StepClock, digests: Digests, open_sink: Callable[[torch.device], Sink], stop: Callable[[], object]
    ) -> None:
        self.sink: Sink | None = None
        self.observers: list[Observer] = []
        self.notes: dict[str, None] = {}
        self._clock, self._digests, self._open_sink, self._stop = clock, digests, open_sink, stop
        self._lock, self._entered = threading.RLock(), list[unobserved]()
        self.subscribe()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entered.append(entered := unobserved())
        entered.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            if self._digests.is_pending:
                self._digests.launch()
        finally:
            self._entered.pop().__exit__()
            self._lock.release()

    def subscribe(self, *observers: Observer) -> None:
        """Only those that have something to do at a call or a probe are told of it, since those are many."""
        self.observers += observers
        self.on_call = [x.on_call for x in self.observers if type(x).on_call is not Observer.on_call]
        self.tells_every_call = any(each.sees_every_call for each in self.observers)
        probing = [each for each in self.observers if type(each).on_probe is not Observer.on_probe]
        self._on_probe = {phase: [each.on_probe for each in probing if phase in each.phases] for phase in Phase}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def add(
        self, phase: Phase, site: str, tensor: Tensor, context: Context = NO_CONTEXT, inputs: Digest | None = None
    ) -> list[Digest]:
        """Takes a probe of each part. `resolve` must follow before the script goes on."""
        digests, clock = [], self._clock
        for part in plain_parts(tensor):
            sink = self.sink or self._open(part.device)
            if not clock.step and phase is not Phase.INIT:
                self.leave_step_0()
            occurrence = clock.occurrences[phase, site] = clock.occurrences.get((phase, site), -1) + 1
            key = new_tuple(ProbeKey, (clock.step, 0, phase, site, occurrence, sink.rank))
            clock.ordinal = (ordinal := clock.ordinal) + 1
            digests.append(digest := sink.add(key, ordinal, part, context, inputs))
            for on_probe in self._on_probe[phase]:
                on_probe(key, part, context, digest)
        if not digests and phase is not Phase.INIT:
            self.note(_UNREADABLE)
        return digests

    def resolve(self, phase: Phase, *, waits: bool = False, shared: Tensor | None = None) -> Tensor | None:
        """Overwrites in place. A gradient may be `shared` with other nodes, so its replacement is returned instead."""
        if (sink := self.sink) and (waits or not sink.only_records or len(sink.prober.unresolved) > MOST_UNRESOLVED):
            for part, right in sink.replacements(self._clock.step, phase, waits):
                if part is shared:
                    return right
                self._digests.launch()
                overwrite(part, right)
        return None

    def leave_step_0(self) -> None:
        if not self._clock.step:
            self.end_step(complete=True)

    def end_step(self, complete: bool) -> None:
        if not self.sink:
            return
        self.resolve(Phase.UPDATE, waits=True)
        end = self._clock.end_step(complete)
        if complete:
            for observer in self.observers:
                observer.after_step(end.step)
            self.subscribe()
        if self.sink.end_step(end):
            self._stop()

    def _open(self, device: torch.device) -> Sink:
        self.sink = self._open_sink(device)
        for observer in self.observers:
            observer.on_open()
        return self.sink
