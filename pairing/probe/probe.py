"""A probe, once its tensor has been digested."""

import zlib
from typing import NamedTuple

from torch import Tensor

from pairing.job.keys import ProbeKey
from pairing.probe.digest import digest


class Probe(NamedTuple):
    key: ProbeKey
    ordinal: int
    """Its place in the order of its step."""
    elements: int
    place: int
    """A checksum of the key, shape and type. Where it differs, two runs are no longer in step."""
    digest: int

    @classmethod
    def take(cls, key: ProbeKey, ordinal: int, tensor: Tensor) -> "Probe":
        place = f"{key.micro_batch} {key.phase} {key.site} {key.occurrence} {tensor.dtype} {tuple(tensor.shape)}"
        return cls(key, ordinal, tensor.numel(), zlib.crc32(place.encode()), digest(tensor))
