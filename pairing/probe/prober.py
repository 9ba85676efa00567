"""The tap that takes probes. Pairs, traces, checks, replays and guards all get theirs from it."""

from collections.abc import Callable, Container
from itertools import takewhile

from torch import Tensor

from pairing.probe.digest import Digest, Digests, layout_of
from pairing.probe.keys import NO_CONTEXT, Context, Phase, Probe, ProbeKey, new_tuple
from pairing.probe.tap import Tap, Tensors
from pairing.probe.tensors import is_lazy

ProbeSink = Callable[[list[Probe]], object]
"""It is given some probes of one step, in their order."""
_UPDATE, _REDUCED = Phase.UPDATE, Phase.REDUCED


class Prober(Tap):
    """Taking a probe does not wait for the device. `resolve` does, once for all, and hands them to the sink.

    Probes of the `immediate` phases are resolved as they are taken. So where the graph is cut on XLA depends on
    those alone, and not on the side or on any mismatch.
    """

    def __init__(
        self, sink: ProbeSink, immediate: Container[Phase] = (Phase.INIT,), digests: Digests | None = None
    ) -> None:
        self._sink, self.immediate, self._digests = sink, immediate, digests or Digests()
        self.kept_phases: Container[Phase] = ()
        """`_compare` needs the tensors of these."""
        self.unresolved: list[Probe] = []
        self._tensors: list[Tensor | None] = []
        self._undelivered: list[tuple[int, Digest, Digest | None]] = []
        """Those of the unresolved whose digests are still on a device: their place, digest and inputs."""
        self._step = self._ordinal = 0

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        return self.together({key: tensor})[key]

    def together(self, tensors: Tensors) -> Tensors:
        first, example = next(iter(tensors.items()))
        # On XLA, a view is traced differently from the tensor that would overwrite it. A copy is not.
        # The optimizer's state is overwritten in place.
        if (is_traced := is_lazy(example)) and first.phase is not _UPDATE:
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            self.add(key, tensor)
        if first.phase in self.immediate:
            return tensors | self.resolve(first.step)
        if first.phase is _UPDATE or (first.phase is _REDUCED and not is_traced):
            self._digests.launch()  # These are about to be written to.
        return tensors

    def add(self, key: ProbeKey, tensor: Tensor, context: Context = NO_CONTEXT, inputs: Digest | None = None) -> Digest:
        """Takes a probe, and leaves launching and resolving to the caller."""
        digest = self._digests.add(tensor, layout := layout_of(tensor.dtype, tensor.shape))
        if key.step != self._step:
            self._step, self._ordinal = key.step, 0
        if type(inputs) is int:
            context, inputs = new_tuple(Context, (context.call, context.is_received, inputs)), None
        if type(digest) is not int or inputs is not None:
            self._undelivered.append((len(self.unresolved), digest, inputs))
        self.unresolved.append(
            new_tuple(Probe, (key, self._ordinal, layout.elements, layout.signature, digest, context))
        )
        self._tensors.append(tensor if key.phase in self.kept_phases else None)
        self._ordinal += 1
        return digest

    def wait(self, *figures: Tensor) -> list[float]:
        """Waits for the device once, for these and for every probe that has been taken."""
        return [number() for number in list(map(self._digests.number, figures))]

    def resolve(self, step: int) -> Tensors:
        self._digests.wait()
        probes, tensors = self.unresolved, self._tensors
        for place, digest, inputs in self._undelivered:
            key, ordinal, elements, signature, _, context = probes[place]
            if inputs is not None:
                context = new_tuple(Context, (context.call, context.is_received, int(inputs)))
            probes[place] = new_tuple(Probe, (key, ordinal, elements, signature, int(digest), context))
        self.unresolved, self._tensors, self._undelivered = [], [], []
        if probes and not probes[0].key.step == probes[-1].key.step == step:  # The next step has begun.
            count = len(list(takewhile(lambda probe: probe.key.step == step, probes)))
            self.unresolved, probes = probes[count:], probes[:count]
            self._tensors, tensors = tensors[count:], tensors[:count]
        if not probes:
            return {}
        self._sink(probes)
        return self._compare(probes, tensors)

    def discard(self, step: int) -> None:
        self._digests.wait()
        self._ordinal -= len(self.unresolved)
        self.unresolved, self._tensors, self._undelivered = [], [], []

    def _compare(self, probes: list[Probe], tensors: list[Tensor | None]) -> Tensors:
        """For the sides of a pair. For each tensor that was wrong, gives the right one, which may be itself, mended."""
        return {}


class NoProber(Prober):
    """For a run that nothing watches."""

    def __init__(self) -> None:
        super().__init__(lambda _: None)

    def together(self, tensors: Tensors) -> Tensors:
        return tensors
