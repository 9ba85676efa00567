"""Takes probes of tensors."""

import zlib

import torch
from torch import Tensor

from pairing.probe.digest import Digests, digests_on
from pairing.probe.keys import Probe, ProbeKey
from pairing.probe.tensors import to_host


class Prober:
    """Taking a probe does not wait for the device. Reading them does, once for all."""

    def __init__(self) -> None:
        self._digests: Digests | None = None
        self._device: torch.device | None = None
        self._values: list[int] = []
        self._taken: list[tuple[ProbeKey, int, int]] = []
        self.ordinal = 0
        """Of the next probe to be read."""

    def take(self, key: ProbeKey, tensor: Tensor) -> None:
        place = f"{key.micro_batch} {key.phase} {key.site} {key.occurrence} {tensor.dtype} {tuple(tensor.shape)}"
        self._taken.append((key, tensor.numel(), zlib.crc32(place.encode())))
        if self._digests is None or tensor.device != self._device:
            self._values += self._digests.read() if self._digests else []
            self._digests, self._device = digests_on(tensor.device), tensor.device
        self._digests.add(tensor)

    def launch(self) -> None:
        """After this the tensors taken so far may change."""
        if self._digests:
            self._digests.launch()

    def wait(self, *others: Tensor) -> list[Tensor]:
        """Brings `others` to the host along with the digests, so that the next read has nothing to wait for."""
        return self._digests.wait(*others) if self._digests else to_host(*others)

    def read(self) -> list[Probe]:
        digests = self._values + (self._digests.read() if self._digests else [])
        probes = [
            Probe(key, self.ordinal + index, elements, place, digest)
            for index, ((key, elements, place), digest) in enumerate(zip(self._taken, digests, strict=True))
        ]
        self._values, self._taken, self.ordinal = [], [], self.ordinal + len(probes)
        return probes
