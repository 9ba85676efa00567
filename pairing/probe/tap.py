"""The one interface between a workload and whatever watches it."""

from torch import Tensor

from pairing.job.keys import ProbeKey

Tensors = dict[ProbeKey, Tensor]


class Tap:
    """A tap never writes to a tensor, since an earlier tap may still hold it. This one does nothing at all."""

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        """Returns the tensor to go on with: this one, or another of the same shape, type and strides."""
        return tensor

    def together(self, tensors: Tensors) -> Tensors:
        """The same for tensors of one phase that are all there at once, so that one wait for the device serves all."""
        return {key: self(key, tensor) for key, tensor in tensors.items()}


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
