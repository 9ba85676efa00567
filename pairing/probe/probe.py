"""Takes a probe of a tensor."""

import zlib

from torch import Tensor

from pairing.job.keys import Probe, ProbeKey
from pairing.probe.digest import digest


def take_probe(key: ProbeKey, ordinal: int, tensor: Tensor) -> Probe:
    place = f"{key.micro_batch} {key.phase} {key.site} {key.occurrence} {tensor.dtype} {tuple(tensor.shape)}"
    return Probe(key, ordinal, tensor.numel(), zlib.crc32(place.encode()), digest(tensor))
