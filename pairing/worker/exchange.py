"""What two paired ranks say to each other: digests one way, and a tensor only when it is asked for.

The publisher never waits for an answer. It keeps each tensor until the subscriber releases it, and is
held back only when those fill its window.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice, takewhile, zip_longest
from queue import Empty, SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor

from pairing.probe.digest import digest
from pairing.probe.keys import Call, Context, Phase, Probe, ProbeKey
from pairing.probe.tensors import fetched, is_lazy, memory_of
from pairing.protocol.pairing_pb2 import PeerMessage
from pairing.protocol.wire import CHUNK_BYTES

Send = Callable[[PeerMessage], None]
Defer = Callable[[Callable[[], None]], None]
T = TypeVar("T")

# A burst of probes leaves as one message, at the price of the subscriber lagging by this much.
_LINGER_SECONDS = 0.004
_MAX_BATCH = 10_000
_MAX_DESCRIPTORS = 100_000
_CHUNKS_IN_FLIGHT = 8
_FETCH_ATTEMPTS = 3


class DamagedTensor(ConnectionError):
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
        self._ids: dict[tuple[object, ...], int] = {}
        self._count = self._released = 0
        self._held: dict[int, Tensor] = {}
        self._costs: dict[int, int] = {}
        self._on_host: dict[int, Tensor] = {}
        """The one that was last fetched."""
        self.held_bytes = 0
        threading.Thread(target=self._send_when_wanted, daemon=True).start()

    def publish(self, probe: Probe, tensor: Tensor | None, *, is_free: bool = False) -> None:
        """With a tensor, which must not change until it is released, the digest leaves at once.

        A tensor that is free takes no room in the window.
        """
        cost = 0 if tensor is None or is_free else tensor.nbytes
        with self._changed:
            self._add_to_batch(probe, cost)
            self._count += 1
            if tensor is None or self._count <= self._released:
                return
            self._held[self._count - 1] = tensor
            self._is_wanted.set()
            if cost:
                self._costs[self._count - 1] = cost
                self.held_bytes += cost
                self._changed.wait_for(lambda: self.held_bytes <= self._window_bytes or len(self._costs) <= 1)

    def end_stage(self) -> None:
        with self._changed:
            self._batch.ends_stage = True
            self._flush()

    def on_release(self, release: PeerMessage.Release) -> None:
        with self._changed:
            self._released = max(self._released, release.below)
            for number in [*release.numbers, *takewhile(lambda number: number < release.below, self._held)]:
                self._held.pop(number, None)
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

    def _add_to_batch(self, probe: Probe, cost: int) -> None:
        if len(self._batch.values) == _MAX_BATCH:
            self._flush()
        if len(self._ids) == _MAX_DESCRIPTORS:  # Shapes that keep changing must not fill memory.
            self._flush()
            self._ids.clear()
        batch, fields = self._batch, (*probe.key[1:5], probe.elements, probe.signature, *probe.context[:2], cost)
        if fields not in self._ids:
            self._ids[fields] = len(self._ids)
            names = [field.name for field in PeerMessage.Descriptor.DESCRIPTOR.fields]
            batch.descriptors.add(**dict(zip(names, (self._ids[fields], *fields), strict=True)))
        if not batch.ids:
            batch.first_ordinal = probe.ordinal
        if probe.context.inputs:
            batch.inputs.extend([0] * (len(batch.ids) - len(batch.inputs)) + [probe.context.inputs])
        batch.ids.append(self._ids[fields])
        batch.values.append(probe.digest)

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
    def __init__(self, send: Send, window_bytes: int, rank: int) -> None:
        self._send, self._window_bytes, self.rank = send, window_bytes, rank
        self.batches: SimpleQueue[PeerMessage.Digests] = SimpleQueue()
        self.chunks: SimpleQueue[bytes] = SimpleQueue()
        self.waiting_seconds = 0.0
        self._descriptors: dict[int, tuple[Probe, int]] = {}
        self._arrived: deque[tuple[Probe, int]] = deque()
        self._has_stage_ended = self._is_silent = False
        self._count = self._held_bytes = 0
        self._held: dict[int, tuple[int, int]] = {}
        """By ordinal: the number and the cost of each tensor of this stage that can still be fetched."""
        self._unsent: list[int] = []
        self._unsent_bytes = 0

    def next(self, step: int, timeout: float | None = None) -> Probe | None:
        """The publisher's next probe. None at the end of its stage, or while it is silent for longer than `timeout`."""
        while not self._arrived:
            if self._has_stage_ended:
                return None
            # The publisher may be waiting for room, and this side for a probe that is still to come.
            while timeout != 0 and self._held_bytes > self._window_bytes * 3 // 4:
                self.release(next(iter(self._held)))
            try:
                self._unpack(self.wait_for(self.batches, 0 if timeout and self._is_silent else timeout), step)
            except Empty:
                self._is_silent |= bool(timeout)
                return None
        probe, cost = self._arrived.popleft()
        self._held[probe.ordinal] = self._count, cost
        self._count, self._held_bytes = self._count + 1, self._held_bytes + cost
        return probe

    def release(self, ordinal: int) -> None:
        """Told four times a window, the publisher never stands still for long."""
        number, cost = self._held.pop(ordinal, (0, 0))
        if cost:
            self._unsent.append(number)
            self._unsent_bytes, self._held_bytes = self._unsent_bytes + cost, self._held_bytes - cost
            if self._unsent_bytes >= self._window_bytes // 4:
                self._send_release(PeerMessage.Release(numbers=self._unsent))

    def end_stage(self) -> None:
        """Once `next` has reached it."""
        self._held, self._held_bytes, self._has_stage_ended = {}, 0, False
        self._send_release(PeerMessage.Release(below=self._count))

    def can_fetch(self, probe: Probe) -> bool:
        return probe.ordinal in self._held

    def fetch(self, published: Probe, like: Tensor) -> Tensor:
        """The publisher's tensor, on the CPU. It is checked there, out of reach of this side's device."""
        tensor = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
        memory, offsets = memory_of(tensor), range(0, tensor.nbytes, CHUNK_BYTES)
        for _ in range(_FETCH_ATTEMPTS):
            unasked = iter(offsets)
            for offset in offsets:
                for wanted in islice(unasked, 1 if offset else _CHUNKS_IN_FLIGHT):
                    self._send(PeerMessage(fetch={"index": self._held[published.ordinal][0], "offset": wanted}))
                chunk, target = self.wait_for(self.chunks), memory[offset:][:CHUNK_BYTES]
                if len(chunk) == len(target):
                    target[:] = chunk
            if (arrived := digest(tensor, as_on=like.device)) == published.digest:
                return tensor
        raise DamagedTensor(arrived)

    def wait_for(self, queue: SimpleQueue[T], timeout: float | None = None) -> T:
        started = time.perf_counter()
        try:
            return queue.get(timeout=timeout)
        finally:
            self.waiting_seconds += time.perf_counter() - started

    def _unpack(self, batch: PeerMessage.Digests, step: int) -> None:
        for each in batch.descriptors:
            key = ProbeKey(step, each.micro_batch, Phase(each.phase), each.site, each.occurrence, self.rank)
            probe = Probe(key, 0, each.elements, each.signature, 0, Context(Call(each.call), each.is_received))
            self._descriptors[each.id] = probe, each.window_bytes
        rows = zip_longest(batch.ids, batch.values, batch.inputs, fillvalue=0)
        for ordinal, (number, value, inputs) in enumerate(rows, start=batch.first_ordinal):
            (key, _, elements, signature, _, context), cost = self._descriptors[number]
            probe = Probe(ProbeKey(step, *key[1:]), ordinal, elements, signature, value, Context(*context[:2], inputs))
            self._arrived.append((probe, cost))
        self._has_stage_ended, self._is_silent = batch.ends_stage, False

    def _send_release(self, release: PeerMessage.Release) -> None:
        self._send(PeerMessage(release=release))
        self._unsent, self._unsent_bytes = [], 0


class Exchange:
    """Both directions. The reference publishes probes; the suspect publishes its final weights."""

    def __init__(self, send: Send, window_bytes: int, rank: int, on_main_thread: Defer) -> None:
        self.publisher = Publisher(send, window_bytes, on_main_thread)
        self.subscriber = Subscriber(send, window_bytes, rank)

    def deliver(self, message: PeerMessage) -> None:
        match message.WhichOneof("body"):
            case "digests":
                self.subscriber.batches.put(message.digests)
            case "chunk":
                self.subscriber.chunks.put(message.chunk)
            case "release":
                self.publisher.on_release(message.release)
            case "fetch":
                self.publisher.on_fetch(message.fetch)
