"""What two paired ranks say to each other: digests one way, and a tensor only when it is asked for.

The publisher never waits for an answer. It keeps each tensor until the subscriber has passed it, and is
held back only when those fill its window.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pairing.probe.digest import digest
from pairing.probe.tensors import fetched, is_lazy, memory_of
from pairing.protocol.pairing_pb2 import PeerMessage
from pairing.protocol.wire import CHUNK_BYTES, EVERYTHING_PASSED

Send = Callable[[PeerMessage], None]
Defer = Callable[[Callable[[], None]], None]
T = TypeVar("T")

# A burst of probes leaves as one message, at the price of the subscriber lagging by this much.
_LINGER_SECONDS = 0.004
_MAX_BATCH = 50_000
_CHUNKS_IN_FLIGHT = 8
_FETCH_ATTEMPTS = 3


class Published(NamedTuple):
    number: int
    place: int
    digest: int


class DamagedTensor(Exception):
    """The peer's tensor never arrived with the digest that the peer had published for it."""

    def __init__(self, digest: int) -> None:
        super().__init__(f"a tensor from the peer failed its digest {_FETCH_ATTEMPTS} times")
        self.digest = digest
        """Of what arrived last."""


class Publisher:
    def __init__(self, send: Send, window_bytes: int, on_main_thread: Defer) -> None:
        self._send, self._window_bytes, self._on_main_thread = send, window_bytes, on_main_thread
        self._changed = threading.Condition()
        self._batch = PeerMessage.Digests()
        self._is_wanted = threading.Event()
        self._count = self._passed = 0
        self._held: dict[int, Tensor] = {}
        self._costs: dict[int, int] = {}
        self._on_host: dict[int, Tensor] = {}
        """The one that was last fetched."""
        self.held_bytes = 0
        threading.Thread(target=self._send_when_wanted, daemon=True).start()

    def publish(self, place: int, value: int, tensor: Tensor | None, *, is_free: bool = False) -> None:
        """With a tensor, which must not change until it is passed, the digest leaves at once.

        A tensor that is free takes no room in the window.
        """
        with self._changed:
            self._batch.places.append(place)
            self._batch.values.append(value)
            self._count += 1
            if len(self._batch.values) == _MAX_BATCH:
                self._flush()
            if tensor is None or self._count <= self._passed:
                return
            self._held[self._count - 1] = tensor
            self._is_wanted.set()
            if not is_free:
                self._costs[self._count - 1] = tensor.nbytes
                self.held_bytes += tensor.nbytes
                self._changed.wait_for(lambda: self.held_bytes <= self._window_bytes or len(self._costs) <= 1)

    def end_stage(self) -> None:
        with self._changed:
            self._batch.ends_stage = True
            self._flush()

    def on_passed(self, passed: int) -> None:
        with self._changed:
            self._passed = max(self._passed, passed)
            for number in [number for number in self._held if number < passed]:
                del self._held[number]
                self.held_bytes -= self._costs.pop(number, 0)
            self._changed.notify_all()

    def on_fetch(self, fetch: PeerMessage.Fetch) -> None:
        with self._changed:
            held = self._held[fetch.index]

        def serve() -> None:
            if fetch.index not in self._on_host:
                self._on_host = {fetch.index: fetched(held)}
            self._send(PeerMessage(chunk=bytes(memory_of(self._on_host[fetch.index])[fetch.offset :][:CHUNK_BYTES])))

        if is_lazy(held):  # It is not safe to read from a second thread.
            self._on_main_thread(serve)
        else:
            serve()

    def _send_when_wanted(self) -> None:
        while self._is_wanted.wait():
            time.sleep(_LINGER_SECONDS)
            with self._changed:
                self._is_wanted.clear()
                if self._batch.values:
                    self._flush()

    def _flush(self) -> None:
        self._send(PeerMessage(digests=self._batch))
        self._batch = PeerMessage.Digests()


class Subscriber:
    def __init__(self, send: Send, window_bytes: int) -> None:
        self._send, self._window_bytes = send, window_bytes
        self.batches: SimpleQueue[PeerMessage.Digests] = SimpleQueue()
        self.chunks: SimpleQueue[bytes] = SimpleQueue()
        self.waiting_seconds = 0.0
        self._arrived: deque[tuple[int, int] | None] = deque()
        self._count = 0
        self._unreported_bytes = 0

    def next(self) -> Published | None:
        """The publisher's next probe, or None at the end of its stage."""
        while not self._arrived:
            batch = self.wait_for(self.batches)
            self._arrived.extend(zip(batch.places, batch.values, strict=True))
            if batch.ends_stage:
                self._arrived.append(None)
        if self._arrived[0] is None:
            return None
        place, value = self._arrived[0]
        self._arrived.popleft()
        self._count += 1
        return Published(self._count - 1, place, value)

    def end_stage(self) -> None:
        """Skips whatever is left of the publisher's stage."""
        while self.next():
            pass
        self._arrived.popleft()
        if self._unreported_bytes:
            self._report_passed(self._count)

    def passed(self, num_bytes: int) -> None:
        """Done with the latest probe. Told four times a window, the publisher never stands still for long."""
        self._unreported_bytes += num_bytes
        if self._unreported_bytes >= self._window_bytes // 4:
            self._report_passed(self._count)

    def give_up(self) -> None:
        """Nothing more will be fetched, so the publisher need keep nothing."""
        self._report_passed(EVERYTHING_PASSED)

    def fetch(self, published: Published, like: Tensor) -> Tensor:
        """The publisher's tensor, on the CPU. It is checked there, out of reach of this side's device."""
        tensor = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
        memory, offsets = memory_of(tensor), range(0, tensor.nbytes, CHUNK_BYTES)
        for _ in range(_FETCH_ATTEMPTS):
            unasked = iter(offsets)
            for offset in offsets:
                for wanted in islice(unasked, 1 if offset else _CHUNKS_IN_FLIGHT):
                    self._send(PeerMessage(fetch=PeerMessage.Fetch(index=published.number, offset=wanted)))
                chunk, target = self.wait_for(self.chunks), memory[offset:][:CHUNK_BYTES]
                if len(chunk) == len(target):
                    target[:] = chunk
            if (arrived := digest(tensor, as_on=like.device)) == published.digest:
                return tensor
        raise DamagedTensor(arrived)

    def wait_for(self, queue: SimpleQueue[T]) -> T:
        started = time.perf_counter()
        item = queue.get()
        self.waiting_seconds += time.perf_counter() - started
        return item

    def _report_passed(self, passed: int) -> None:
        self._unreported_bytes = 0
        self._send(PeerMessage(passed=passed))


class Exchange:
    """Both directions. The reference publishes probes; the suspect publishes its final weights."""

    def __init__(self, send: Send, window_bytes: int, on_main_thread: Defer) -> None:
        self.publisher = Publisher(send, window_bytes, on_main_thread)
        self.subscriber = Subscriber(send, window_bytes)

    def deliver(self, message: PeerMessage) -> None:
        match message.WhichOneof("body"):
            case "digests":
                self.subscriber.batches.put(message.digests)
            case "chunk":
                self.subscriber.chunks.put(message.chunk)
            case "passed":
                self.publisher.on_passed(message.passed)
            case "fetch":
                self.publisher.on_fetch(message.fetch)
