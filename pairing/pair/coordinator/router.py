"""Admits workers and ranks, relays between paired ranks, and passes the rest on. It does no I/O."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from grpc import StatusCode as Code

from pairing.config.job import MAX_RANKS
from pairing.config.secrets import CommandLabels
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import PROTOCOL, Mailbox
from pairing.probe.keys import Role

_SHUTDOWN_SECONDS = 3


class PeerId(NamedTuple):
    role: Role
    rank: int | None = None
    """None for the worker itself."""
    node: int = 0
    """A worker's place among those of its side."""


@dataclass
class Connection:
    """A worker's or a rank's. It outlives the streams that carry it."""

    peer_id: PeerId
    hello: pb.Hello
    mailbox: Mailbox = field(default_factory=Mailbox)
    on_post: Callable[[], None] = lambda: None
    stream: "asyncio.Task[None] | None" = None
    heard: float = field(default_factory=time.monotonic)
    progressed: float = field(default_factory=time.monotonic)
    broken_since: float | None = None
    progress: int = 0
    position: str = ""

    @property
    def is_worker(self) -> bool:
        return self.peer_id.rank is None

    def post(self, message: pb.Message) -> None:
        self.mailbox.post(message)
        self.on_post()


class Refusal(Exception):
    def __init__(self, code: Code, why: str) -> None:
        self.code, self.why = code, why


class Router:
    def __init__(self, roles: tuple[Role, ...]) -> None:
        self.connections: dict[PeerId, Connection] = {}
        self.wire_bytes = 0
        self.is_closing = False
        self.progressed = time.monotonic()
        self.on_connected: Callable[[Connection], None] = lambda connection: None
        self.on_message: Callable[[PeerId, pb.Message], None] = lambda peer_id, message: None
        self._roles, self._labels = roles, CommandLabels()

    def command_label(self, hello: pb.Hello) -> str:
        return self._labels.label(hello.program, hello.arguments_tag)

    def workers(self, role: Role | None = None) -> list[Connection]:
        return [each for each in self.connections.values() if each.is_worker and role in (None, each.peer_id.role)]

    def missing_roles(self) -> list[Role]:
        """The sides that still lack a worker."""
        joined = {role: self.workers(role) for role in self._roles}
        return [role for role, workers in joined.items() if not workers or len(workers) < workers[0].hello.num_nodes]

    def forget_ranks(self) -> None:
        """Those of another launch may then connect."""
        self.connections = {each.peer_id: each for each in self.workers()}

    def allow_for_pause(self, seconds: float) -> None:
        """A coordinator that was frozen has heard nothing meanwhile, and that is no worker's fault."""
        now = time.monotonic()
        self.progressed = min(self.progressed + seconds, now)
        for connection in self.connections.values():
            connection.heard = min(connection.heard + seconds, now)
            connection.progressed = min(connection.progressed + seconds, now)
            connection.broken_since = connection.broken_since and min(connection.broken_since + seconds, now)

    def admit(self, hello: pb.Hello) -> Connection:
        if self.is_closing:
            raise Refusal(Code.UNAVAILABLE, "the run is ending")
        if hello.protocol != PROTOCOL:
            why = f"it speaks protocol version {hello.protocol}, not {PROTOCOL}; install the same Pairing on both"
            raise Refusal(Code.FAILED_PRECONDITION, why)
        if not (hello.host + hello.part).isprintable():
            raise Refusal(Code.INVALID_ARGUMENT, "its name holds a control character; give it another --host")
        if hello.is_redial and not any(each.hello.worker == hello.worker for each in self.connections.values()):
            raise Refusal(Code.ABORTED, "the run has restarted while this worker was away")
        if (peer_id := self._place_of(hello)) not in self.connections:
            self.connections[peer_id] = Connection(peer_id, hello)
            self.progressed = time.monotonic()
            self.on_connected(self.connections[peer_id])
        return self.connections[peer_id]

    def _place_of(self, hello: pb.Hello) -> PeerId:
        if not hello.role:
            raise Refusal(Code.INVALID_ARGUMENT, "this run is no sweep; give --role reference or --role suspect")
        if hello.role not in self._roles or hello.rank >= MAX_RANKS:
            raise Refusal(Code.INVALID_ARGUMENT, f"this run has no such role or rank: {hello.role[:20]}")
        role = Role(hello.role)
        worker = next((each.peer_id for each in self.workers(role) if each.hello.worker == hello.worker), None)
        if hello.HasField("rank") and not worker:
            raise Refusal(Code.FAILED_PRECONDITION, "this rank's worker has not joined")
        peer_id = PeerId(role, hello.rank) if hello.HasField("rank") else worker or self._free_place(role, hello)
        if peer_id in self.connections and self.connections[peer_id].hello.worker != hello.worker:
            raise Refusal(Code.ALREADY_EXISTS, f"rank {peer_id.rank} of the {role} is taken")
        return peer_id

    async def wait_for_hang_ups(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while any(connection.stream for connection in self.connections.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def receive(self, connection: Connection, frame: pb.Frame) -> None:
        connection.heard, connection.position = time.monotonic(), frame.position
        if frame.messages or frame.progress != connection.progress:
            connection.progress = frame.progress
            self.progressed = connection.progressed = connection.heard
        for message in connection.mailbox.open(frame):
            if not message.HasField("relay"):
                self.on_message(connection.peer_id, message)
            elif peer := self.connections.get(PeerId(connection.peer_id.role.peer, connection.peer_id.rank)):
                peer.post(message)

    def _free_place(self, role: Role, hello: pb.Hello) -> PeerId:
        others = self.workers(role)
        if others and others[0].hello.num_nodes != hello.num_nodes:
            raise Refusal(Code.ALREADY_EXISTS, f"the role {role} is taken by a worker with another --nnodes")
        for node in [hello.node] if hello.HasField("node") else range(min(hello.num_nodes or 1, MAX_RANKS)):
            if PeerId(role, None, node) not in self.connections:
                return PeerId(role, None, node)
        raise Refusal(Code.ALREADY_EXISTS, f"the role {role} is taken by {others[0].hello.host}")
