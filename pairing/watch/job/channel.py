"""A rank's line to the agent on its node. It never waits, and needs only the standard library."""

import json
import os
import socket
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

WATCH_VARIABLE = "PAIRING_WATCH"
FAULTY_EXIT_CODE = 11
_MOST_UNSENT_BYTES = 4 << 20
_SECONDS_TO_FLUSH = 1


class Check(StrEnum):
    REPEAT = "repeat"
    REROUTE = "reroute"
    RECOMPUTE = "recompute"
    REPLICAS = "replicas"


class Settings(NamedTuple):
    socket: str
    """In the abstract namespace, so that it needs no disk."""
    folder: str
    """For the tensors of saved calls."""
    budget: float

    def as_variable(self) -> dict[str, str]:
        return {WATCH_VARIABLE: json.dumps(self)}

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(*json.loads(os.environ[WATCH_VARIABLE]))


class Channel:
    """Lines of JSON, as `watch/messages.py` defines them. It raises OSError once the agent is gone."""

    def __init__(self, settings: Settings) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._socket.connect(f"\0{settings.socket}")
        self._unsent = self._unread = b""

    @property
    def is_behind(self) -> bool:
        return bool(self._unsent)

    def send(self, event: str, **fields: object) -> None:
        self._unsent += json.dumps({"event": event, **fields}).encode() + b"\n"
        if len(self._unsent) > _MOST_UNSENT_BYTES:
            raise ConnectionError("the agent reads nothing")
        self._flush()

    def orders(self) -> list[dict[str, Any]]:
        if self._unsent:
            self._flush()
        try:
            received = self._socket.recv(1 << 16)
        except BlockingIOError:
            return []
        if not received:
            raise ConnectionError("the agent has ended")
        *lines, self._unread = (self._unread + received).split(b"\n")
        return list(map(json.loads, lines))

    def close(self, *, flushes: bool = True) -> None:
        with self._socket, suppress(OSError):
            if flushes and self._unsent:
                self._socket.settimeout(_SECONDS_TO_FLUSH)
                self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]


def report_failure(channel: Channel | None, error: Exception) -> None:
    """Of Pairing's own code. The job must never see it."""
    with suppress(Exception):
        channel = channel or Channel(Settings.from_environment())
        channel.send("gave-up", why=f"{type(error).__name__}: {error}".partition("\n")[0][:200])
        channel.close()
