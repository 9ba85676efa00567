"""What two paired ranks say to each other: digests one way, and a tensor's blocks only where they differ.

The publisher never waits for an answer. It keeps each tensor until the subscriber releases it, and is
held back only when those fill its window.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile, zip_longest
from queue import Empty, SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.attribution.requests import Parcel
from pairing.pair.protocol.pairing_pb2 import PeerMessage
from pairing.pair.protocol.wire import Assembler, in_parts
from pairing.probe.digest import digest_on_host
from pairing.probe.keys import CallKind, Context, Phase, Probe, ProbeKey
from pairing.probe.tensors import is_lazy, memory_of
from pairing.probe.transfers import Kept, split_in_blocks

Send = Callable[[PeerMessage], None]
Defer = Callable[[Callable[[], None]], None]
T = TypeVar("T")

# A burst of probes leaves as one message, at the price of the subscriber lagging by this much.
_LINGER_SECONDS = 0.004
_MAX_BATCH = 10_000
_MAX_DESCRIPTORS = 100_000
_BLOCKS_IN_FLIGHT = 16
_FETCH_ATTEMPTS = 3


class DamagedTensor(ConnectionError):
    """The peer's tensor never arrived with the digest that the peer had published for it."""

    def __init__(self, block: PeerMessage.Block) -> None:
        super().__init__(block.failure or f"a tensor from the peer failed its digest {_FETCH_ATTEMPTS} times")
        self.digest = block.tensor_digest
        """What the peer's host found it to have."""


class _Served:
    """A kept tensor that is being fetched. The host first checks all of it against the digest that was published."""

    def __init__(self, kept: Kept, published: int) -> None:
        self._blocks = split_in_blocks(kept.tensor)
        for _ in range(_FETCH_ATTEMPTS):
            self._checksums: list[int] = []
            self._digest = digest_on_host(kept.tensor, kept.device.type, map(self._note, self._blocks))
            if self._digest == published:
                break

    def answer(self, fetch: PeerMessage.Fetch) -> PeerMessage:
        message = PeerMessage(block={"checksum": self._checksums[fetch.block], "tensor_digest": self._digest})
        if message.block.checksum != fetch.checksum:
            message.block.data = bytes(memory_of(_on_host := self._blocks[fetch.block].cpu()))
        return message

    def _note(self, block: Tensor) -> Tensor:
        self._checksums.append(xxh3_64_intdigest(memory_of(on_host := block.cpu())))
        return on_host


class Publisher:
    def __init__(self, send: Send, window_bytes: int, on_main_thread: Defer) -> None:
        self._send, self._window_bytes, self._on_main_thread = send, window_bytes, on_main_thread
        self._changed = threading.Condition()
        self._batch = PeerMessage.Digests()
        self._is_wanted = threading.Event()
        self._ids: dict[tuple[object, ...], int] = {}
        self._count = self._released = 0
        self._held: dict[int, tuple[Kept, int]] = {}
        self._costs: dict[int, int] = {}
        self._served: dict[int, _Served] = {}
        """The one that was last fetched."""
        self._fetches: SimpleQueue[PeerMessage.Fetch] = SimpleQueue()
        self.held_bytes = 0
        for work in (self._send_when_wanted, self._serve_fetches):
            threading.Thread(target=work, daemon=True).start()

    def publish(self, probe: Probe, kept: Kept | None, *, is_free: bool = False) -> None:
        """With a tensor, which must not change until it is released, the digest leaves at once.

        A tensor that is free takes no room in the window.
        """
        cost = 0 if kept is None or is_free else kept.tensor.nbytes
        with self._changed:
            self._add_to_batch(probe, cost)
            self._count += 1
            if kept is None or self._count <= self._released:
                return
            self._held[self._count - 1] = kept, probe.digest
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
                self._served.pop(number, None)
                self.held_bytes -= self._costs.pop(number, 0)
            self._changed.notify_all()

    def on_fetch(self, fetch: PeerMessage.Fetch) -> None:
        if is_lazy(self._held[fetch.index][0].tensor):  # It is not safe to read from a second thread.
            self._on_main_thread(partial(self._serve, fetch))
        else:
            self._fetches.put(fetch)

    def _serve_fetches(self) -> None:
        while True:
            self._serve(self._fetches.get())

    def _serve(self, fetch: PeerMessage.Fetch) -> None:
        try:
            kept, published = self._held[fetch.index]
            with kept.reading():
                if not (served := self._served.get(fetch.index)):
                    self._served = {fetch.index: (served := _Served(kept, published))}
                answer = served.answer(fetch)
        except Exception as error:  # The peer waits for an answer, whatever the device raises.
            traceback.print_exc()
            answer = PeerMessage(block={"failure": f"the peer could not read its tensor: {error!r}"[:500]})
        self._send(answer)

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
        self.blocks: SimpleQueue[PeerMessage.Block] = SimpleQueue()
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

    def fetch(self, published: Probe, ours: tuple[Tensor, ...]) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each of our blocks that differs from the publisher's: its number, theirs and ours, both on the host.

        They are checked there, out of reach of this side's device. Only a few are held at a time.
        """
        unasked, asked = enumerate(ours), deque[tuple[int, Tensor, int, int]]()

        def ask(number: int, block: Tensor, attempt: int = 1) -> None:
            checksum = xxh3_64_intdigest(memory_of(block := block.cpu()))
            asked.append((number, block, checksum, attempt))
            index = self._held[published.ordinal][0]
            self._send(PeerMessage(fetch={"index": index, "block": number, "checksum": checksum}))

        while True:
            for number, block in islice(unasked, _BLOCKS_IN_FLIGHT - len(asked)):
                ask(number, block)
            if not asked:
                return
            (number, block, checksum, attempt), answer = asked.popleft(), self.wait_for(self.blocks)
            is_usable, data = answer.tensor_digest == published.digest and not answer.failure, answer.data
            if is_usable and answer.checksum == checksum:
                continue
            if is_usable and len(data) == block.nbytes and xxh3_64_intdigest(data) == answer.checksum:
                memory_of(theirs := torch.empty_like(block))[:] = data
                yield number, theirs, block
            elif is_usable and attempt < _FETCH_ATTEMPTS:
                ask(number, block, attempt + 1)
            else:
                for _ in asked:  # Their answers are on the way, and must not be taken for the next fetch's.
                    self.wait_for(self.blocks)
                raise DamagedTensor(answer)

    def wait_for(self, queue: SimpleQueue[T], timeout: float | None = None) -> T:
        started = time.perf_counter()
        try:
            return queue.get(timeout=timeout)
        finally:
            self.waiting_seconds += time.perf_counter() - started

    def _unpack(self, batch: PeerMessage.Digests, step: int) -> None:
        for each in batch.descriptors:
            key = ProbeKey(step, each.micro_batch, Phase(each.phase), each.site, each.occurrence, self.rank)
            probe = Probe(key, 0, each.elements, each.signature, 0, Context(CallKind(each.call), each.is_received))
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
    """Both directions. The reference publishes probes; the suspect its final weights, or in a diff its probes."""

    def __init__(self, send: Send, window_bytes: int, rank: int, on_main_thread: Defer) -> None:
        self.publisher = Publisher(send, window_bytes, on_main_thread)
        self.subscriber = Subscriber(send, window_bytes, rank)
        self._send, self._assembler, self._parcels = send, Assembler(), SimpleQueue[Parcel]()

    def swap(self, ours: Parcel) -> Parcel:
        """For the one that the other side gives."""
        for message in in_parts(ours):
            self._send(PeerMessage(part=message.part))
        return self.subscriber.wait_for(self._parcels)

    def deliver(self, message: PeerMessage) -> None:
        match message.WhichOneof("body"):
            case "digests":
                self.subscriber.batches.put(message.digests)
            case "block":
                self.subscriber.blocks.put(message.block)
            case "release":
                self.publisher.on_release(message.release)
            case "fetch":
                self.publisher.on_fetch(message.fetch)
            case "part":
                if parcel := self._assembler.add(message.part):
                    self._parcels.put(parcel)
