"""Turns the signals that ask a coordinator to stop into a list, which it reads when it is safe to."""

import signal
import time
from typing import Any, NamedTuple


class Received(NamedTuple):
    name: str
    time: float


class StopSignals:
    def __init__(self) -> None:
        self.received: list[Received] = []
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            self._earlier_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        self.received.append(Received(signal.Signals(number).name, time.monotonic()))
