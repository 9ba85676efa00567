"""Times stretches of a job's work. A GPU runs behind the host, so its times are read once the step's digests are."""

import time
from collections.abc import Callable
from typing import Any

import torch

from pairing.hardware.gpus import gpu_module
from pairing.probe.digest import Digests

Reading = Callable[[], float]
"""Seconds. Call it after `Stopwatch.wait`."""
Lap = Callable[[], Reading]
"""Call it when the stretch is over."""


class Stopwatch:
    def __init__(self, digests: Digests) -> None:
        self._digests, self._streams = digests, set[Any]()

    def start(self, device: torch.device, clock: Callable[[], float] = time.perf_counter) -> Lap:
        """`clock` is the host's. On a GPU, a stretch takes as long as the slower of the host and the device does."""
        began, first = clock(), None if device.type == "cpu" else self._event(device)

        def stop() -> Reading:
            last, seconds = first and self._event(device), clock() - began
            return lambda: max(seconds, first.elapsed_time(last) / 1000) if first else seconds

        return stop

    def wait(self) -> None:
        """For the digests and the times together, with one synchronization for each device."""
        while self._streams:
            with gpu_module().stream(stream := self._streams.pop()):
                self._digests.number(torch.zeros((), device=stream.device))
        self._digests.wait()

    def _event(self, device: torch.device) -> Any:
        self._streams.add(stream := gpu_module().current_stream(device))
        (event := gpu_module().Event(enable_timing=True)).record(stream)
        return event
