"""Streams and events. Kernels run at once, but the order that a GPU would promise is kept track of, and enforced."""

import fcntl
import os
import threading
import time
import warnings
from collections import Counter
from functools import cache
from itertools import count

import torch

from standin.runtime import runtime

lock = threading.RLock()
_streams, _ids = {}, count(1)
_finished = Counter()
"""By stream: how much of its work the host has waited for."""
_deliveries = []
"""Copies to the host that have not been waited for."""
settings = {"warns": False, "graph": None}


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return runtime.get_device() if index is None else index


@cache
def _open(index):
    """With STANDIN_EXCLUSIVE, a folder for the locks, only one process can use a device."""
    if folder := os.environ.get("STANDIN_EXCLUSIVE"):
        held = os.open(f"{folder}/{os.environ['STANDIN_HOST']}-{index}.lock", os.O_CREAT)
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("the device is busy or unavailable") from None


class Stream:
    def __init__(self, device=None, number=None):
        self.device, self.number = torch.device("standin", index_of(device)), next(_ids) if number is None else number
        _open(self.device.index)
        self.after = Counter()
        """By stream, itself included: how much work its next kernel is sure to come after."""
        _streams[self.device.index, self.number] = self

    def record_event(self):
        with lock:
            return self.after.copy()

    def wait_event(self, event):
        with lock:
            self.after |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        if settings["graph"]:
            raise RuntimeError("operation not permitted when stream is capturing")
        if settings["warns"]:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        with lock:
            for stream, done in self.after.items():
                _finished[stream] = max(_finished[stream], done)
            for delivery in [each for each in _deliveries if each[1] <= _finished[each[0]]]:
                _deliveries.remove(delivery)
                delivery[2]()

    def launch(self, reads, writes):
        """Of storages."""
        with lock:
            for storage in (*reads, *writes):
                writer, turn = getattr(storage, "written", (self, 0))
                if turn > max(self.after[writer], _finished[writer]):
                    raise RuntimeError(f"a race: stream {self.number} has not waited for stream {writer.number}")
            self.after[self] += 1
            self.wrote(writes)

    def wrote(self, storages):
        for storage in storages:
            storage.written = self, self.after[self]

    def deliver_later(self, copy):
        with lock:
            _deliveries.append((self, self.after[self], copy))


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self._stream, self._turn, self._time = stream, stream.after[stream], time.perf_counter()

    def elapsed_time(self, later):
        if later._turn > _finished[later._stream]:
            raise RuntimeError("both events must be completed before calculating elapsed time")
        return 1000 * (later._time - self._time)


def current_stream(device=None):
    key = (index := index_of(device)), runtime.get_stream(index)
    with lock:
        return _streams.get(key) or Stream(*key)


def synchronize(device=None):
    for (index, _), other in list(_streams.items()):
        if index == index_of(device):
            current_stream(device).wait_stream(other)
    current_stream(device).synchronize()
