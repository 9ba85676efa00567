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
from itertools import chain, count, filterfalse, islice, repeat, takewhile
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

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

# Digests leave no more often than this, so a burst of probes is one message.
_LINGER_SECONDS = 0.004
_MAX_BATCH = 10_000
_MAX_DESCRIPTORS = 100_000
_BLOCKS_IN_FLIGHT = 16
_FETCH_ATTEMPTS = 3
_DESCRIPTOR_FIELDS = [field.name for field in PeerMessage.Descriptor.DESCRIPTOR.fields]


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
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._batch: list[Probe] = []
        self._costs_in_batch: list[int] = []
        self._is_awaited, self._sent_at = False, 0.0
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

    def publish(self, probe: Probe, kept: Kept | None, is_free: bool = False) -> None:
        """A tensor must not change until it is released. One that is free takes no room in the window."""
        cost = 0 if kept is None or is_free else kept.tensor.nbytes
        with self._lock:
            if len(self._batch) == _MAX_BATCH:
                self._flush()
            self._batch.append(probe)
            self._costs_in_batch.append(cost)
            self._count = (number := self._count) + 1
            if kept is None or number < self._released:
                return
            self._held[number], self._is_awaited = (kept, probe.digest), True
            if cost:
                self._costs[number] = cost
                self.held_bytes += cost
                if not self._has_room():
                    self._flush()
                    self._changed.wait_for(self._has_room)

    def send_soon(self) -> None:
        """The subscriber waits for the digest of a tensor that is kept. The rest can go at the end of the stage."""
        if not self._is_awaited or self._is_wanted.is_set():
            return
        if time.monotonic() - self._sent_at < _LINGER_SECONDS:
            self._is_wanted.set()
        else:
            with self._lock:
                self._flush()

    def end_stage(self) -> None:
        with self._lock:
            self._flush(ends_stage=True)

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

    def _has_room(self) -> bool:
        return self.held_bytes <= self._window_bytes or len(self._costs) <= 1

    def _send_when_wanted(self) -> None:
        while self._is_wanted.wait():
            time.sleep(_LINGER_SECONDS)
            with self._lock:
                self._is_wanted.clear()
                if self._batch:
                    self._flush()

    def _flush(self, *, ends_stage: bool = False) -> None:
        probes, ids = self._batch, self._ids
        if len(ids) >= _MAX_DESCRIPTORS:  # Shapes that keep changing must not fill memory.
            ids.clear()
        batch = (message := PeerMessage()).digests
        batch.ends_stage, batch.first_ordinal = ends_stage, probes[0].ordinal if probes else 0
        described = [
            (*key[1:5], elements, signature, context.call, context.is_received, cost)
            for (key, _, elements, signature, _, context), cost in zip(probes, self._costs_in_batch, strict=True)
        ]
        for fields in filterfalse(ids.__contains__, described):
            ids[fields] = len(ids)
            batch.descriptors.add(**dict(zip(_DESCRIPTOR_FIELDS, (ids[fields], *fields), strict=True)))
        batch.ids.extend(map(ids.__getitem__, described))
        batch.values.extend([probe.digest for probe in probes])
        if any(inputs := [probe.context.inputs for probe in probes]):
            batch.inputs.extend(inputs)
        self._batch, self._costs_in_batch, self._is_awaited, self._sent_at = [], [], False, time.monotonic()
        self._send(message)


class _Descriptor(NamedTuple):
    place: tuple[int, Phase, str, int]
    """Its key, without the step and the rank."""
    elements: int
    signature: int
    call: CallKind
    is_received: bool
    cost: int


class Subscriber:
    def __init__(self, send: Send, window_bytes: int, rank: int) -> None:
        self._send, self._window_bytes, self.rank = send, window_bytes, rank
        self.batches: SimpleQueue[PeerMessage.Digests] = SimpleQueue()
        self.blocks: SimpleQueue[PeerMessage.Block] = SimpleQueue()
        self.waiting_seconds = 0.0
        self._descriptors: dict[int, _Descriptor] = {}
        self._arrived: deque[tuple[_Descriptor, int, int, int]] = deque()
        """Each with its ordinal, its digest and its inputs'."""
        self._has_stage_ended = self._is_silent = False
        self._count = self._held_bytes = 0
        self._held: dict[int, tuple[int, int]] = {}
        """By ordinal: the number and the cost of each tensor of this stage that can still be fetched."""
        self._unsent: list[int] = []
        self._unsent_bytes = 0

    def next(self, step: int, timeout: float | None = None) -> Probe | None:
        """The publisher's next probe. None at the end of its stage, or while it is silent for longer than `timeout`."""
        if not (self._arrived or self._wait_for_probes(timeout)):
            return None
        (place, elements, signature, call, is_received, cost), ordinal, digest, inputs = self._arrived.popleft()
        self._held[ordinal] = self._count, cost
        self._count, self._held_bytes = self._count + 1, self._held_bytes + cost
        key = ProbeKey(step, *place, self.rank)
        return Probe(key, ordinal, elements, signature, digest, Context(call, is_received, inputs))

    def take_if_equal(self, ours: Probe) -> bool:
        """Takes and releases the publisher's next probe, if it has our site, kind of call and digest."""
        if not (self._arrived or self._wait_for_probes(None)):
            return False
        theirs, _, digest, _ = self._arrived[0]
        if digest != ours.digest or theirs.place != ours.key[1:5] or theirs.call is not ours.context.call:
            return False
        self._arrived.popleft()
        if theirs.cost:
            self._release(self._count, theirs.cost)
        self._count += 1
        return True

    def release(self, ordinal: int) -> None:
        number, cost = self._held.pop(ordinal, (0, 0))
        if cost:
            self._held_bytes -= cost
            self._release(number, cost)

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

    def _wait_for_probes(self, timeout: float | None) -> bool:
        while not (self._arrived or self._has_stage_ended):
            # The publisher may be waiting for room, and this side for a probe that is still to come.
            while timeout != 0 and self._held_bytes > self._window_bytes * 3 // 4:
                self.release(next(iter(self._held)))
            try:
                self._unpack(self.wait_for(self.batches, 0 if timeout and self._is_silent else timeout))
            except Empty:
                self._is_silent |= bool(timeout)
                break
        return bool(self._arrived)

    def _unpack(self, batch: PeerMessage.Digests) -> None:
        for each in batch.descriptors:
            place = each.micro_batch, Phase(each.phase), each.site, each.occurrence
            facts = each.elements, each.signature, CallKind(each.call), each.is_received, each.window_bytes
            self._descriptors[each.id] = _Descriptor(place, *facts)
        described, inputs = map(self._descriptors.__getitem__, batch.ids), chain(batch.inputs, repeat(0))
        self._arrived += zip(described, count(batch.first_ordinal), batch.values, inputs, strict=False)
        self._has_stage_ended, self._is_silent = batch.ends_stage, False

    def _release(self, number: int, cost: int) -> None:
        """Told four times a window, the publisher never stands still for long."""
        self._unsent.append(number)
        self._unsent_bytes += cost
        if self._unsent_bytes >= self._window_bytes // 4:
            self._send_release(PeerMessage.Release(numbers=self._unsent))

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
