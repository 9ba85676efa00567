"""The gRPC service: admits workers and ranks, relays between pairs, and passes the rest to the barrier."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError

from pairing.config.options import MAX_RANKS
from pairing.coordinator.router import Connection, PeerId
from pairing.errors import UsageError
from pairing.probe.keys import Role
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.security import Security
from pairing.protocol.wire import (
    HEARTBEAT_SECONDS,
    MAX_FRAME_BYTES,
    METHOD,
    PROTOCOL,
    SERVICE,
    TOKEN_HEADER,
    TOKEN_VARIABLE,
    Address,
)

log = structlog.get_logger()
Context = grpc.aio.ServicerContext[bytes, bytes]
Code = grpc.StatusCode
_WINDING_UP_SECONDS = 2


class Refusal(Exception):
    def __init__(self, code: grpc.StatusCode, why: str) -> None:
        self.code, self.why = code, why


class Service:
    def __init__(self, roles: tuple[Role, ...], token: str) -> None:
        self.connections: dict[PeerId, Connection] = {}
        self.wire_bytes = 0
        self.is_closing = False
        self.progressed = time.monotonic()
        self.on_connected: Callable[[Connection], None] = lambda connection: None
        self.on_message: Callable[[PeerId, pb.Message], None] = lambda peer_id, message: None
        self._roles, self._token = roles, token
        # With SO_REUSEPORT, gRPC's default, two coordinators would share a port in silence.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_FRAME_BYTES)]
        handler: Any = grpc.stream_stream_rpc_method_handler(self._session)
        handlers = [grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})]
        self.server = grpc.aio.server(handlers=handlers, options=options)

    def workers(self, role: Role | None = None) -> list[Connection]:
        return [
            connection
            for peer_id, connection in self.connections.items()
            if peer_id.rank is None and role in (None, peer_id.role)
        ]

    def missing_roles(self) -> list[Role]:
        """The sides that still lack a worker."""
        joined = {role: self.workers(role) for role in self._roles}
        return [
            role
            for role, connections in joined.items()
            if not connections or len(connections) < connections[0].hello.num_nodes
        ]

    def bind(self, address: Address, security: Security) -> Address:
        authority, key, certificate = security.pem_files()
        if authority and not certificate:
            raise UsageError("--tls-ca on the coordinator needs --tls-cert and --tls-key")
        try:
            if key and certificate:
                credentials = grpc.ssl_server_credentials([(key, certificate)], authority, bool(authority))
                return Address(address.host, self.server.add_secure_port(str(address), credentials))
            return Address(address.host, self.server.add_insecure_port(str(address)))
        except RuntimeError:
            raise UsageError(f"--listen {address}: the port is in use, or the host is not this one") from None

    async def stop(self) -> None:
        """gRPC prints a traceback for each call that is still winding up when the event loop ends."""
        await self.server.stop(None)
        if winding_up := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(winding_up, timeout=_WINDING_UP_SECONDS)

    async def _session(self, _requests: object, context: Context) -> None:
        try:
            self._authenticate(context)
            if (first := await self._read(context)) is not None:
                await self._serve(self._admit(first.hello), context)
            return
        except Refusal as refusal:
            code, why = refusal.code, refusal.why
        except (DecodeError, ValueError) as error:
            code, why = Code.INVALID_ARGUMENT, f"malformed message: {str(error).partition(chr(10))[0]}"
        log.warning("refused a caller", peer=context.peer(), why=why)
        await context.abort(code, why)

    def _authenticate(self, context: Context) -> None:
        offered = dict(context.invocation_metadata() or ()).get(TOKEN_HEADER, b"")
        if self._token and not (isinstance(offered, bytes) and hmac.compare_digest(offered, self._token.encode())):
            raise Refusal(Code.UNAUTHENTICATED, f"wrong or missing token; set {TOKEN_VARIABLE}")

    def _admit(self, hello: pb.Hello) -> Connection:
        if self.is_closing:
            raise Refusal(Code.UNAVAILABLE, "the run is ending")
        if hello.protocol != PROTOCOL:
            why = f"it speaks protocol version {hello.protocol}, not {PROTOCOL}; install the same Pairing on both"
            raise Refusal(Code.FAILED_PRECONDITION, why)
        if hello.role not in self._roles or hello.rank >= MAX_RANKS:
            raise Refusal(Code.INVALID_ARGUMENT, f"this run has no such role or rank: {hello.role[:20]}")
        role = Role(hello.role)
        worker = next(
            (connection.peer_id for connection in self.workers(role) if connection.hello.worker == hello.worker), None
        )
        if hello.HasField("rank") and not worker:
            raise Refusal(Code.FAILED_PRECONDITION, "this rank's worker has not joined")
        peer_id = PeerId(role, hello.rank) if hello.HasField("rank") else worker or self._free_place(role, hello)
        if peer_id in self.connections and self.connections[peer_id].hello.worker != hello.worker:
            raise Refusal(Code.ALREADY_EXISTS, f"rank {peer_id.rank} of the {role} is taken")
        if peer_id not in self.connections:
            self.connections[peer_id] = Connection(peer_id, hello)
            self.progressed = time.monotonic()
            self.on_connected(self.connections[peer_id])
        return self.connections[peer_id]

    def _free_place(self, role: Role, hello: pb.Hello) -> PeerId:
        others = self.workers(role)
        if others and others[0].hello.num_nodes != hello.num_nodes:
            raise Refusal(Code.ALREADY_EXISTS, f"the role {role} is taken by a worker with another --nnodes")
        for node in [hello.node] if hello.HasField("node") else range(min(hello.num_nodes or 1, MAX_RANKS)):
            if PeerId(role, None, node) not in self.connections:
                return PeerId(role, None, node)
        raise Refusal(Code.ALREADY_EXISTS, f"the role {role} is taken by {others[0].hello.host}")

    async def _serve(self, connection: Connection, context: Context) -> None:
        if connection.stream:  # The caller has given up on its old stream before we noticed.
            connection.stream.cancel()
        connection.stream = stream = asyncio.current_task()
        connection.broken_since = None
        connection.mailbox.rewind()
        writer = asyncio.create_task(self._write(connection, context))
        try:
            while (frame := await self._read(context)) is not None:
                self._receive(connection, frame)
        finally:
            writer.cancel()
            if connection.stream is stream:
                connection.stream, connection.broken_since = None, time.monotonic()

    async def _read(self, context: Context) -> pb.Frame | None:
        if not isinstance(raw := await context.read(), bytes):
            return None
        self.wire_bytes += len(raw)
        return pb.Frame.FromString(raw)

    def _receive(self, connection: Connection, frame: pb.Frame) -> None:
        connection.heard, connection.position = time.monotonic(), frame.position
        if frame.messages or frame.progress != connection.progress:
            connection.progress, self.progressed = frame.progress, connection.heard
        for message in connection.mailbox.open(frame):
            if not message.HasField("relay"):
                self.on_message(connection.peer_id, message)
            elif peer := self.connections.get(PeerId(connection.peer_id.role.peer, connection.peer_id.rank)):
                peer.post(message)

    async def _write(self, connection: Connection, context: Context) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The reader sees a break too.
            while True:
                connection.has_mail.clear()
                raw = connection.mailbox.next_frame().SerializeToString()
                self.wire_bytes += len(raw)
                await context.write(raw)
                if not connection.mailbox.has_unsent:
                    heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, connection.has_mail.set)
                    await connection.has_mail.wait()
                    heartbeat.cancel()
