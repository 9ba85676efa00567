"""Takes probes of tensors."""

import zlib

from torch import Tensor

from pairing.job.keys import Probe, ProbeKey
from pairing.probe.digest import Digests, digests_on


class Prober:
    """Taking a probe does not wait for the device. Reading them does, once for all."""

    def __init__(self) -> None:
        self._digests: Digests | None = None
        self._taken: list[tuple[ProbeKey, int, int]] = []
        self.ordinal = 0
        """Of the next probe to be read."""

    def take(self, key: ProbeKey, tensor: Tensor) -> None:
        place = f"{key.micro_batch} {key.phase} {key.site} {key.occurrence} {tensor.dtype} {tuple(tensor.shape)}"
        self._taken.append((key, tensor.numel(), zlib.crc32(place.encode())))
        self._digests = self._digests or digests_on(tensor.device)
        self._digests.add(tensor)

    def read(self) -> list[Probe]:
        digests = self._digests.read() if self._digests else []
        probes = [
            Probe(key, self.ordinal + index, elements, place, digest)
            for index, ((key, elements, place), digest) in enumerate(zip(self._taken, digests, strict=True))
        ]
        self._digests, self._taken, self.ordinal = None, [], self.ordinal + len(probes)
        return probes
