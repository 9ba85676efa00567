"""The receiving end of an exchange: it reads the publisher's digests, and fetches the blocks that differ."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice, repeat
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.pair.protocol.pairing_pb2 import PeerMessage
from pairing.pair.worker.publisher import Send
from pairing.probe.keys import CallKind, Context, Phase, Probe, ProbeKey
from pairing.probe.tensors import memory_of

T = TypeVar("T")

_BLOCKS_IN_FLIGHT = 16
_FETCH_ATTEMPTS = 3


class DamagedTensor(ConnectionError):
    """The peer's tensor never arrived with the digest that the peer had published for it."""

    def __init__(self, block: PeerMessage.Block) -> None:
        super().__init__(block.failure or f"a tensor from the peer failed its digest {_FETCH_ATTEMPTS} times")
        self.digest = block.tensor_digest
        """What the peer's host found it to have."""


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
