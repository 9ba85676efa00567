"""The 64-bit digest that stands in for a tensor's bits: one function for each kind of device.

A digest depends on the elements' bits and order, the shape and the type, but not on the strides.
"""

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.probe.lanes import lanes, words_of
from pairing.probe.tensors import is_lazy, memory_of, start_work, to_host

_SMALL_BYTES = 256 << 10
_MOST_ROWS = 1024


class Digests(ABC):
    """Digests under way. A tensor must not change between `add` and `launch`, which the other methods imply."""

    def __init__(self) -> None:
        self._values: list[int] = []

    @abstractmethod
    def add(self, tensor: Tensor) -> None: ...

    def launch(self) -> None:  # noqa: B027
        """Sets the device to work on all that were added, and does not wait for it."""

    def wait(self, *others: Tensor) -> list[Tensor]:
        """The one wait for the device. It brings `others` to the host as well."""
        return to_host(*others)

    def read(self) -> list[int]:
        """All since the last read, in order."""
        self.wait()
        values, self._values = self._values, []
        return values


def _seed(tensor: Tensor) -> int:
    return xxh3_64_intdigest(f"{tensor.dtype}{tuple(tensor.shape)}".encode())


class Xxh3(Digests):
    def add(self, tensor: Tensor) -> None:
        dense = tensor.cpu().contiguous()  # No copy for a contiguous CPU tensor.
        self._values.append(xxh3_64_intdigest(memory_of(dense), _seed(tensor)))


class Lanes(Digests):
    """In tensor operations. On XLA they are part of the graph, and launching them cuts it."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds: list[int] = []
        self._order: list[int] = []
        """The index of each pair of sums, launched ones first."""
        self._sums: list[Tensor] = []
        self._launched: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        self._seeds.append(_seed(tensor))
        self._start(len(self._seeds) - 1, tensor)

    def launch(self) -> None:
        if self._sums:
            self._launched.append(torch.cat(self._sums))
            self._sums.clear()  # On XLA, whatever is still alive becomes an output of the graph.
            start_work(self._launched[-1].device)

    def wait(self, *others: Tensor) -> list[Tensor]:
        self.launch()
        on_host = to_host(*others, *self._launched)
        found = dict(
            zip(self._order, (row for sums in on_host[len(others) :] for row in sums.view(-1, 2).tolist()), strict=True)
        )
        self._values += [xxh3_64_intdigest(array("i", found[index]), seed) for index, seed in enumerate(self._seeds)]
        self._seeds, self._order, self._launched = [], [], []
        return on_host[: len(others)]

    def _start(self, index: int, tensor: Tensor) -> None:
        self._order.append(index)
        if is_lazy(tensor):
            from pairing.probe import xla

            self._sums.append(xla.lanes_of(tensor))
        else:
            self._sums.append(lanes(words_of(tensor)))


class KernelLanes(Lanes):
    """The same values from the Triton kernel. Small tensors of one size wait, and share a launch."""

    def __init__(self) -> None:
        super().__init__()
        self._small: dict[tuple[int, torch.dtype], dict[int, Tensor]] = defaultdict(dict)

    def launch(self) -> None:
        while self._small:
            self._run_kernel(self._small.popitem()[1])
        super().launch()

    def _start(self, index: int, tensor: Tensor) -> None:
        words = words_of(tensor)
        kind = len(words), words.dtype
        self._small[kind][index] = words
        if words.nbytes > _SMALL_BYTES or len(self._small[kind]) == _MOST_ROWS:
            self._run_kernel(self._small.pop(kind))

    def _run_kernel(self, rows: dict[int, Tensor]) -> None:
        from pairing.probe.lanes_kernel import lanes_of_rows

        words = list(rows.values())
        with torch.cuda.device(words[0].device if words[0].is_cuda else -1):
            self._order += rows
            self._sums.append(lanes_of_rows(words).view(-1))


def algorithm(device_kind: str) -> str:
    return "lanes-2x32" if device_kind in ("cuda", "xla") else "xxh3-64"


def digests_on(device: torch.device) -> Digests:
    return {"cuda": KernelLanes, "xla": Lanes}.get(device.type, Xxh3)()


def digest(tensor: Tensor, as_on: torch.device | None = None) -> int:
    """With `as_on`, the digest that a CPU tensor would have on that device. The host computes it."""
    digests = Lanes() if as_on and as_on.type == "cuda" else digests_on(as_on or tensor.device)
    digests.add(tensor)
    return digests.read()[0]


def digest_of_all(tensors: Iterable[Tensor]) -> int:
    """The same on every device. It is for the end of a run and for checkpoints, where a copy does no harm."""
    digests = Xxh3()
    for tensor in tensors:
        digests.add(tensor.detach())
    return xxh3_64_intdigest(array("Q", digests.read()))
