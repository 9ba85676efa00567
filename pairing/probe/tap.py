"""The one interface between a workload and whatever watches it."""

from collections.abc import Callable

from torch import Tensor

from pairing.probe.keys import ProbeKey

Compute = Callable[[], Tensor]
Tensors = dict[ProbeKey, Tensor]


class Tap:
    """A tap never writes to a tensor, since an earlier tap may still hold it. This one does nothing at all."""

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        """Returns the tensor to go on with: this one, or another of the same shape, type and strides."""
        return tensor

    def together(self, tensors: Tensors) -> Tensors:
        """The same for tensors of one phase that are all there at once, so that one wait for the device serves all."""
        return {key: self(key, tensor) for key, tensor in tensors.items()}

    def resolve(self, step: int) -> Tensors:
        """A tap may put off its answer on a step's tensors until this is called. Returns those to be replaced."""
        return {}

    def discard(self, step: int) -> None:
        """The attempt at a step that is not yet resolved began from wrong weights, and counts for nothing."""

    def around_matmul(self, key: ProbeKey, compute: Compute, *operands: Tensor) -> Compute:
        """Wraps a linear layer's forward matmul, of its inputs, its weight and any bias. No digest is taken there."""
        return compute

    def around_path(self, key: ProbeKey, compute: Compute) -> Compute:
        """Wraps the path from a block's input to its rotated queries, or keys."""
        return compute

    def at_block(self, key: ProbeKey, inputs: Tensor, outputs: Tensor) -> None:
        """The residual stream before a transformer block, and after it."""


class Chain(Tap):
    def __init__(self, *taps: Tap) -> None:
        self._taps = taps

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        for tap in self._taps:
            tensor = tap(key, tensor)
        return tensor

    def together(self, tensors: Tensors) -> Tensors:
        for tap in self._taps:
            tensors = tap.together(tensors)
        return tensors

    def resolve(self, step: int) -> Tensors:
        return {key: tensor for tap in self._taps for key, tensor in tap.resolve(step).items()}

    def discard(self, step: int) -> None:
        for tap in self._taps:
            tap.discard(step)

    def around_matmul(self, key: ProbeKey, compute: Compute, *operands: Tensor) -> Compute:
        for tap in self._taps:
            compute = tap.around_matmul(key, compute, *operands)
        return compute

    def around_path(self, key: ProbeKey, compute: Compute) -> Compute:
        for tap in self._taps:
            compute = tap.around_path(key, compute)
        return compute

    def at_block(self, key: ProbeKey, inputs: Tensor, outputs: Tensor) -> None:
        for tap in self._taps:
            tap.at_block(key, inputs, outputs)
