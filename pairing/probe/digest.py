"""The 64-bit digest that stands in for a tensor's bits: one function for each kind of device.

A digest depends on the elements' bits and order, the shape and the type, but not on the strides.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.probe.bits import memory_of
from pairing.probe.lanes import lanes, words_of

_SMALL_BYTES = 256 << 10
_MOST_ROWS = 1024


class Digests(Protocol):
    """Digests under way. A tensor must not change between `add` and `read`."""

    def add(self, tensor: Tensor) -> None: ...

    def read(self) -> list[int]:
        """All since the last read, in order. On an accelerator this is the one wait for the device."""


def _seed(tensor: Tensor) -> int:
    return xxh3_64_intdigest(f"{tensor.dtype}{tuple(tensor.shape)}".encode())


class Xxh3:
    def __init__(self) -> None:
        self._values: list[int] = []

    def add(self, tensor: Tensor) -> None:
        dense = tensor.cpu().contiguous()  # No copy for a contiguous CPU tensor.
        self._values.append(xxh3_64_intdigest(memory_of(dense), _seed(tensor)))

    def read(self) -> list[int]:
        values, self._values = self._values, []
        return values


class Lanes:
    """In tensor operations. On XLA they are part of the graph, and reading them cuts it."""

    def __init__(self) -> None:
        self._seeds: list[int] = []
        self._sums: list[tuple[list[int], Tensor]] = []

    def add(self, tensor: Tensor) -> None:
        self._seeds.append(_seed(tensor))
        if tensor.device.type == "xla":
            from pairing.probe import xla

            self._start(len(self._seeds) - 1, xla.words_of(tensor))
        else:
            self._start(len(self._seeds) - 1, words_of(tensor))

    def read(self) -> list[int]:
        (seeds, sums), self._seeds, self._sums = (self._seeds, self._sums), [], []
        if not seeds:
            return []
        indices, joined = [index for some, _ in sums for index in some], torch.cat([rows for _, rows in sums])
        del sums  # On XLA, whatever is still alive becomes an output of the graph.
        found = dict(zip(indices, to_host(joined).tolist(), strict=True))
        return [xxh3_64_intdigest(array("i", found[index]), seed) for index, seed in enumerate(seeds)]

    def _start(self, index: int, words: Tensor) -> None:
        self._sums.append(([index], lanes(words)[None]))


class KernelLanes(Lanes):
    """The same values from the Triton kernel. Small tensors of one size wait, and share a launch."""

    def __init__(self) -> None:
        super().__init__()
        self._small: dict[tuple[int, torch.dtype], dict[int, Tensor]] = defaultdict(dict)

    def read(self) -> list[int]:
        while self._small:
            self._launch(self._small.popitem()[1])
        return super().read()

    def _start(self, index: int, words: Tensor) -> None:
        kind = len(words), words.dtype
        self._small[kind][index] = words
        if words.nbytes > _SMALL_BYTES or len(self._small[kind]) == _MOST_ROWS:
            self._launch(self._small.pop(kind))

    def _launch(self, rows: dict[int, Tensor]) -> None:
        from pairing.probe.lanes_kernel import lanes_of_rows

        words = list(rows.values())
        with torch.cuda.device(words[0].device if words[0].is_cuda else -1):
            self._sums.append((list(rows), lanes_of_rows(words)))


def to_host(tensor: Tensor) -> Tensor:
    """On XLA this first runs all that has been traced, so that nothing is computed twice."""
    if tensor.device.type == "xla":
        from pairing.probe import xla

        xla.cut()
    return tensor.cpu()


def algorithm(device_kind: str) -> str:
    return "lanes-2x32" if device_kind in ("cuda", "xla") else "xxh3-64"


def digests_on(device: torch.device) -> Digests:
    return {"cuda": KernelLanes, "xla": Lanes}.get(device.type, Xxh3)()


def digest(tensor: Tensor, as_on: torch.device | None = None) -> int:
    """With `as_on`, the digest that a CPU tensor would have on that device."""
    device = as_on or tensor.device
    digests = digests_on(device)
    digests.add(tensor.to(device) if device.type == "cuda" else tensor)
    return digests.read()[0]


def digest_of_all(tensors: Iterable[Tensor]) -> int:
    """The same on every device. It is for the end of a run and for checkpoints, where a copy does no harm."""
    digests = Xxh3()
    for tensor in tensors:
        digests.add(tensor.detach())
    return xxh3_64_intdigest(array("Q", digests.read()))
