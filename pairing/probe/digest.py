"""The 64-bit digest that stands in for a tensor's bits, and how a device's digests reach the host in one wait.

A digest depends on the elements' bits and order, the shape and the type, but not on the strides.
"""

import ctypes
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.probe.lanes import lanes_of_rows, words_of
from pairing.probe.tensors import memory_of
from pairing.probe.transfers import blocks_of, start_work, to_host

Digest = SupportsIndex
"""`int` gives its value. If a device is still to deliver it, that waits for the device."""

_SMALL_BYTES = 256 << 10
_MOST_ROWS = 1024


class Layout(NamedTuple):
    seed: int
    signature: int
    elements: int
    bytes_at: Callable[[int], Any]


@lru_cache(maxsize=1 << 14)
def layout_of(dtype: torch.dtype, shape: torch.Size) -> Layout:
    text, elements = f"{dtype}{tuple(shape)}".encode(), shape.numel()
    memory = ctypes.c_ubyte * (elements * dtype.itemsize)
    return Layout(xxh3_64_intdigest(text), zlib.crc32(text), elements, memory.from_address)


@cache
def uses_lanes(device_kind: str) -> bool:
    return device_kind == "xla" or is_gpu(device_kind)


def algorithm(device_kind: str) -> str:
    return "lanes-2x32" if uses_lanes(device_kind) else "xxh3-64"


def _xxh3(tensor: Tensor) -> int:
    return int(Digests().add(tensor.cpu().contiguous()))


def _of_lanes(sums: list[int], seed: int) -> int:
    return xxh3_64_intdigest(array("i", sums), seed)


class Combined(list[Digest]):
    """One digest of several, in their order."""

    def __index__(self) -> int:
        return xxh3_64_intdigest(array("Q", self))  # type: ignore[type-var]


class _Pending:
    """A digest, or a number, that is still on its device."""

    __slots__ = "_digests", "seed", "value"

    def __init__(self, digests: "Digests", seed: int = 0) -> None:
        self._digests, self.seed = digests, seed
        self.value: Any = None

    def __index__(self) -> Any:
        if self.value is None:
            self._digests.wait()
        return self.value


class Digests:
    """Digests under way, on any devices. A tensor must not change between `add` and the next `launch` or `wait`."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, _OnDevice] = {}
        self._waiting: deque[Callable[[], object]] = deque()

    @property
    def is_pending(self) -> bool:
        return bool(self._devices)

    def add(self, tensor: Tensor, layout: Layout | None = None) -> Digest:
        """A caller that has the tensor's layout saves looking it up."""
        seed, _, _, bytes_at = layout or layout_of(tensor.dtype, tensor.shape)
        if tensor.is_cpu and tensor.is_contiguous():
            return xxh3_64_intdigest(bytes_at(tensor.data_ptr()), seed)
        if not uses_lanes((device := tensor.device).type):
            return _xxh3(tensor)
        self._on(device).add(pending := _Pending(self, seed), tensor)
        return pending

    def number(self, tensor: Tensor) -> Callable[[], float]:
        """The present value of a tensor of one element, which comes to the host with the digests."""
        if tensor.is_cpu or not uses_lanes(tensor.device.type):
            value = tensor.item()
            return lambda: value
        self._on(tensor.device).add_number(pending := _Pending(self), tensor)
        return pending.__index__

    def then(self, action: Callable[[], object]) -> None:
        """Calls it, in its turn, once all that has been added can be read with no wait."""
        if self._devices:
            self._waiting.append(action)
        else:
            action()

    def launch(self) -> None:
        """Sets the devices to work on all that were added, and does not wait for them."""
        for device in self._devices.values():
            device.launch()

    def wait(self) -> None:
        """One synchronization for each device that has something to deliver."""
        while self._devices:
            self._devices.popitem()[1].wait()
        while self._waiting:
            self._waiting.popleft()()

    def _on(self, device: torch.device) -> "_OnDevice":
        if device not in self._devices:
            self._devices[device] = _OnXla(device) if device.type == "xla" else _OnGpu(device)
        return self._devices[device]


class _OnDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._digests: list[_Pending] = []
        self._sums: list[Tensor] = []
        """With two numbers for each digest."""
        self._numbers: dict[_Pending, Tensor] = {}

    def add(self, pending: _Pending, tensor: Tensor) -> None:
        raise NotImplementedError

    def add_number(self, pending: _Pending, tensor: Tensor) -> None:
        self._numbers[pending] = tensor.detach().clone()

    def launch(self) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        self._gather()
        on_host, count = to_host(*self._numbers.values(), *self._sums), len(self._numbers)
        for pending, number in zip(self._numbers, on_host[:count], strict=True):
            pending.value = number.item()
        rows = (row for each in on_host[count:] for row in each.view(-1, 2).tolist())
        for pending, sums in zip(self._digests, rows, strict=True):
            pending.value = _of_lanes(sums, pending.seed)

    def _gather(self) -> None:
        self.launch()


class _OnGpu(_OnDevice):
    """Small tensors of one size share a launch. Each launch is on the stream that was current for its tensors."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._small: dict[tuple[int, torch.dtype], dict[_Pending, Tensor]] = defaultdict(dict)
        self._lanes_of_rows, self._streams = _fastest_lanes(device)[0], set[Any]()
        self._current_stream = partial(gpu_module().current_stream, device)

    def add(self, pending: _Pending, tensor: Tensor) -> None:
        if (words := words_of(tensor)).nbytes > _SMALL_BYTES:
            self._run({pending: words})
            return
        self._small[kind := (words.numel(), words.dtype)][pending] = words
        if len(self._small[kind]) == _MOST_ROWS:
            self._run(self._small.pop(kind))

    def add_number(self, pending: _Pending, tensor: Tensor) -> None:
        super().add_number(pending, tensor)
        self._streams.add(self._current_stream())

    def launch(self) -> None:
        while self._small:
            self._run(self._small.popitem()[1])

    def _run(self, rows: dict[_Pending, Tensor]) -> None:
        self._sums.append(self._lanes_of_rows(list(rows.values())))
        self._digests += rows
        self._streams.add(self._current_stream())

    def _gather(self) -> None:
        self.launch()
        for stream in self._streams - {current := self._current_stream()}:
            current.wait_stream(stream)
        # The parts stay alive until the wait is over, or their own streams could be given their memory.
        self._parts, self._sums = self._sums, [torch.cat(self._sums)] if self._sums else []


class _OnXla(_OnDevice):
    """The digests are part of the graph, and launching them cuts it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._in_the_graph: list[Tensor] = []

    def add(self, pending: _Pending, tensor: Tensor) -> None:
        from pairing.probe import xla

        self._in_the_graph.append(xla.lanes_of(tensor))
        self._digests.append(pending)

    def launch(self) -> None:
        if self._in_the_graph:
            self._sums.append(torch.cat(self._in_the_graph))
            self._in_the_graph.clear()  # Whatever is still alive becomes an output of the graph.
            start_work(self._device)


@cache
def _fastest_lanes(device: torch.device) -> tuple[Callable[[list[Tensor]], Tensor], list[str]]:
    """With a note, if that is not the Triton kernel."""
    try:
        from pairing.probe import lanes_kernel

        known = torch.arange(5000, dtype=torch.int32, device="cpu")
        if lanes_kernel.lanes_of_rows([known.to(device)]).tolist() == lanes_of_rows([known]).tolist():
            return lanes_kernel.lanes_of_rows, []
        why = "it gave a wrong value in a trial"
    except Exception as error:  # Triton, a C compiler or Python's headers may be missing, and each fails its own way.
        why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    note = "digests were taken with tensor operations, which give the same values more slowly than the Triton kernel"
    return lanes_of_rows, [f"{note} ({why})"]


def notes_on_digests(device: torch.device) -> list[str]:
    return _fastest_lanes(device)[1] if is_gpu(device.type) else []


def digest(tensor: Tensor) -> int:
    return int(Digests().add(tensor))


def digest_on_host(tensor: Tensor, device_kind: str, blocks: Iterable[Tensor] | None = None) -> int:
    """The digest that it has on such a device, as the host computes it from the tensor's `blocks_of`."""
    blocks, seed = blocks_of(tensor) if blocks is None else blocks, layout_of(tensor.dtype, tensor.shape).seed
    if not uses_lanes(device_kind):
        running = xxh3_64(seed=seed)
        for block in blocks:
            running.update(memory_of(block))
        return running.intdigest()
    sums, start = torch.zeros(2, dtype=torch.int32, device="cpu"), 0
    for words in map(words_of, blocks):
        sums += lanes_of_rows([words], start)[0]
        start += len(words)
    return _of_lanes(sums.tolist(), seed)


def digest_of_all(tensors: Iterable[Tensor]) -> int:
    """The same on every device. It is for the end of a run and for checkpoints, where a copy does no harm."""
    return int(Combined(_xxh3(tensor.detach()) for tensor in tensors))
