"""PeerId is connected: a connection for each worker and each rank, which outlives its streams."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from pairing.probe.keys import Role
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.mailbox import Mailbox


class PeerId(NamedTuple):
    role: Role
    rank: int | None = None
    """None for the worker itself."""
    node: int = 0
    """A worker's place among those of its side."""


@dataclass
class Connection:
    peer_id: PeerId
    hello: pb.Hello
    mailbox: Mailbox = field(default_factory=Mailbox)
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)
    stream: "asyncio.Task[None] | None" = None
    heard: float = field(default_factory=time.monotonic)
    broken_since: float | None = None
    progress: int = 0
    position: str = ""

    def post(self, message: pb.Message) -> None:
        self.mailbox.post(message)
        self.has_mail.set()
