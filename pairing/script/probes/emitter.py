"""Takes a script's probes: gives each its key, hands it to the sink and the observers, and overwrites wrong ones."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import NO_CONTEXT, Context, Phase
from pairing.probe.parts import overwrite, plain_parts
from pairing.probe.tensors import unobserved
from pairing.script.probes.observer import Observer
from pairing.script.probes.sink import Sink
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

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entered.append(entered := unobserved())
        entered.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            self._digests.launch()
        finally:
            self._entered.pop().__exit__()
            self._lock.release()

    def subscribe(self, *observers: Observer) -> None:
        self.observers += observers

    def note(self, text: str) -> None:
        self.notes[text] = None

    def add(
        self, phase: Phase, site: str, tensor: Tensor, context: Context = NO_CONTEXT, inputs: Digest | None = None
    ) -> list[Digest]:
        """Takes a probe of each part. `resolve` must follow before the script goes on."""
        digests = []
        for part in plain_parts(tensor):
            sink = self.sink or self._open(part.device)
            if phase is not Phase.INIT:
                self.leave_step_0()
            key, ordinal = self._clock.next_probe(phase, site, sink.rank)
            digests.append(sink.add(key, ordinal, part, context, inputs))
            for observer in self.observers:
                observer.on_probe(key, part, context, digests[-1])
        if not digests and phase is not Phase.INIT:
            self.note(_UNREADABLE)
        return digests

    def resolve(self, phase: Phase, *, waits: bool = False, shared: Tensor | None = None) -> Tensor | None:
        """Overwrites in place. A gradient may be `shared` with other nodes, so its replacement is returned instead."""
        if self.sink:
            for part, right in self.sink.replacements(self._clock.step, phase, waits=waits):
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
        if self.sink.end_step(end):
            self._stop()

    def _open(self, device: torch.device) -> Sink:
        self.sink = self._open_sink(device)
        for observer in self.observers:
            observer.on_open()
        return self.sink
