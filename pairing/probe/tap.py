"""The one interface between a workload and whatever watches it."""

from typing import Protocol

from torch import Tensor

from pairing.job.keys import ProbeKey


class Tap(Protocol):
    def __call__(self, key: ProbeKey, tensor: Tensor, /) -> Tensor:
        """Returns the tensor to go on with: this one, or another of the same shape, type and strides.

        A tap never writes to `tensor`, since an earlier tap may still hold it.
        """


def chain(*taps: Tap) -> Tap:
    def chained(key: ProbeKey, tensor: Tensor) -> Tensor:
        for tap in taps:
            tensor = tap(key, tensor)
        return tensor

    return chained
