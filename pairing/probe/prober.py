"""The tap that takes probes. Pairs, traces, checks, replays and guards all get theirs from it."""

from collections import deque
from collections.abc import Callable, Container

from torch import Tensor

from pairing.probe.digest import Digest, Digests, Layout, layout_of
from pairing.probe.keys import NO_CONTEXT, Context, Phase, Probe, ProbeKey
from pairing.probe.tap import Tap, Tensors
from pairing.probe.tensors import is_lazy, replaceable

ProbeSink = Callable[[Probe], object]


class Prober(Tap):
    """Taking a probe does not wait for the device. `resolve` does, once for all, and hands them to the sink.

    Probes of the `immediate` phases are resolved as they are taken. So where the graph is cut on XLA depends on
    those alone, and not on the side or on any mismatch.
    """

    def __init__(
        self, sink: ProbeSink, immediate: Container[Phase] = (Phase.INIT,), digests: Digests | None = None
    ) -> None:
        self._sink, self.immediate, self._digests = sink, immediate, digests or Digests()
        self._unresolved: deque[tuple[ProbeKey, Layout, Digest, Context, Digest | None, Tensor | None]] = deque()
        self._step = self._ordinal = 0

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        return self.together({key: tensor})[key]

    def together(self, tensors: Tensors) -> Tensors:
        first = next(iter(tensors))
        if first.phase is not Phase.UPDATE:  # The optimizer's state is overwritten in place.
            tensors = {key: replaceable(tensor) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            self.add(key, tensor)
        if first.phase in self.immediate:
            return tensors | self.resolve(first.step)
        if first.phase is Phase.UPDATE or (first.phase is Phase.REDUCED and not is_lazy(tensor)):
            self._digests.launch()  # These are about to be written to.
        return tensors

    def add(self, key: ProbeKey, tensor: Tensor, context: Context = NO_CONTEXT, inputs: Digest | None = None) -> Digest:
        """Takes a probe, and leaves launching and resolving to the caller."""
        digest = self._digests.add(tensor, layout := layout_of(tensor.dtype, tensor.shape))
        self._unresolved.append((key, layout, digest, context, inputs, tensor if self._keeps(key) else None))
        return digest

    @property
    def num_unresolved(self) -> int:
        return len(self._unresolved)

    def wait(self, *figures: Tensor) -> list[float]:
        """Waits for the device once, for these and for every probe that has been taken."""
        return [number() for number in list(map(self._digests.number, figures))]

    def resolve(self, step: int) -> Tensors:
        self._digests.wait()
        if step != self._step:
            self._step, self._ordinal = step, 0
        overwrites, unresolved = {}, self._unresolved
        while unresolved and unresolved[0][0].step == step:
            key, layout, digest, context, inputs, tensor = unresolved.popleft()
            if inputs is not None:
                context = Context(context.call, context.is_received, int(inputs))
            self._sink(probe := Probe(key, self._ordinal, layout.elements, layout.signature, int(digest), context))
            self._ordinal += 1
            if (right := self._compare(probe, tensor)) is not None:
                overwrites[key] = right
        return overwrites

    def discard(self, step: int) -> None:
        self._digests.wait()
        self._unresolved.clear()

    def _keeps(self, key: ProbeKey) -> bool:
        """Whether `_compare` needs this probe's tensor."""
        return False

    def _compare(self, probe: Probe, tensor: Tensor | None) -> Tensor | None:
        """For the sides of a pair. If the tensor was wrong, returns the right one, which may be itself, mended."""
        return None


class NoProber(Prober):
    """For a run that nothing watches."""

    def __init__(self) -> None:
        super().__init__(lambda _: None)

    def together(self, tensors: Tensors) -> Tensors:
        return tensors
