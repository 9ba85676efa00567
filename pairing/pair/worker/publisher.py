"""The sending end of an exchange: it publishes digests, and serves the blocks of the tensors that it has kept.

It never waits for an answer. It keeps each tensor until the subscriber releases it, and is held back only when those
fill its window.
"""

import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import filterfalse, takewhile
from queue import SimpleQueue

from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.pair.protocol.pairing_pb2 import PeerMessage
from pairing.probe.digest import digest_on_host
from pairing.probe.keys import Probe
from pairing.probe.tensors import is_lazy, memory_of
from pairing.probe.transfers import Kept, split_in_blocks

Send = Callable[[PeerMessage], None]
Defer = Callable[[Callable[[], None]], None]

# Digests leave no more often than this, so a burst of probes is one message.
_LINGER_SECONDS = 0.004
_MAX_BATCH = 10_000
_MAX_DESCRIPTORS = 100_000
_READ_ATTEMPTS = 3
_DESCRIPTOR_FIELDS = [field.name for field in PeerMessage.Descriptor.DESCRIPTOR.fields]


class _Served:
    """A kept tensor that is being fetched. The host first checks all of it against the digest that was published."""

    def __init__(self, kept: Kept, published: int) -> None:
        self._blocks = split_in_blocks(kept.tensor)
        for _ in range(_READ_ATTEMPTS):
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
