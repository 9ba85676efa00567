"""The tap that takes probes. Pairs, traces, checks, replays and guards all get theirs from it."""

import zlib
from collections import deque
from collections.abc import Callable, Container
from itertools import count

import torch
from torch import Tensor

from pairing.probe.digest import Digests, digests_on
from pairing.probe.keys import NO_CONTEXT, Context, Phase, Probe, ProbeKey
from pairing.probe.tap import Tap, Tensors
from pairing.probe.tensors import is_lazy, replaceable, to_host

ProbeSink = Callable[[Probe], object]


class Prober(Tap):
    """Taking a probe does not wait for the device. `resolve` does, once for all, and hands them to the sink.

    Probes of the `immediate` phases are resolved as they are taken. So where the graph is cut on XLA depends on
    those alone, and not on the side or on any mismatch.
    """

    def __init__(self, sink: ProbeSink, immediate: Container[Phase] = (Phase.INIT,)) -> None:
        self._sink, self._immediate = sink, immediate
        self._digests: Digests | None = None
        self._device: torch.device | None = None
        self._values: deque[int] = deque()
        self._unresolved: deque[tuple[ProbeKey, int, int, Context, Tensor | None]] = deque()
        self._step, self._ordinals = 0, count()

    def __call__(self, key: ProbeKey, tensor: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        return self.together({key: tensor}, context)[key]

    def together(self, tensors: Tensors, context: Context = NO_CONTEXT) -> Tensors:
        first = next(iter(tensors))
        if first.phase is not Phase.UPDATE:  # The optimizer's state is overwritten in place.
            tensors = {key: replaceable(tensor) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            if self._digests is None or tensor.device != self._device:
                self._read()
                self._digests, self._device = digests_on(tensor.device), tensor.device
            self._digests.add(tensor)
            signature = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            self._unresolved.append((key, tensor.numel(), signature, context, tensor if self._keeps(key) else None))
        if first.phase in self._immediate:
            return tensors | self.resolve(first.step)
        if self._digests and (first.phase is Phase.UPDATE or (first.phase is Phase.REDUCED and not is_lazy(tensor))):
            self._digests.launch()  # These are about to be written to.
        return tensors

    def wait(self, figures: Tensor) -> list[float]:
        """Waits for the device once, for these and for every probe that has been taken."""
        return (self._digests.wait(figures) if self._digests else to_host(figures))[0].tolist()

    def resolve(self, step: int) -> Tensors:
        self._read()
        overwrites = {}
        while self._unresolved and self._unresolved[0][0].step == step:
            if step != self._step:
                self._step, self._ordinals = step, count()
            key, elements, signature, context, tensor = self._unresolved.popleft()
            self._sink(probe := Probe(key, next(self._ordinals), elements, signature, self._values.popleft(), context))
            if (right := self._compare(probe, tensor)) is not None:
                overwrites[key] = right
        return overwrites

    def discard(self, step: int) -> None:
        self._read()
        self._values.clear()
        self._unresolved.clear()

    def _read(self) -> None:
        self._values += self._digests.read() if self._digests else []

    def _keeps(self, key: ProbeKey) -> bool:
        """Whether `_compare` needs this probe's tensor."""
        return False

    def _compare(self, probe: Probe, tensor: Tensor | None) -> Tensor | None:
        """For the sides of a pair. Returns the tensor to go on with, if it is another."""
        return None


class NoProber(Prober):
    """For a run that nothing watches."""

    def __init__(self) -> None:
        super().__init__(lambda _: None)

    def together(self, tensors: Tensors, context: Context = NO_CONTEXT) -> Tensors:
        return tensors
