"""The gRPC service: authenticates callers, and carries their frames to and from the router."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError
from safetensors import SafetensorError

from pairing.config.network import Address, Security
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError
from pairing.pair.coordinator.router import Connection, Refusal, Router
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import HEARTBEAT_SECONDS, MAX_FRAME_BYTES, METHOD, SERVICE, TOKEN_HEADER

log = structlog.get_logger()
_Call = grpc.aio.ServicerContext[bytes, bytes]
Code = grpc.StatusCode
_WINDING_UP_SECONDS = 2


class Service:
    router_for: Callable[[pb.Hello], Router]
    """To be set before the server starts."""

    def __init__(self, token: str) -> None:
        self._token = token
        # With SO_REUSEPORT, gRPC's default, two coordinators would share a port in silence.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_FRAME_BYTES)]
        handler: Any = grpc.stream_stream_rpc_method_handler(self._session)
        handlers = [grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})]
        self.server = grpc.aio.server(handlers=handlers, options=options)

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

    async def _session(self, _requests: object, context: _Call) -> None:
        try:
            self._authenticate(context)
            if (first := await self._read(context)) is not None:
                router = self.router_for(first.hello)
                router.wire_bytes += first.ByteSize()
                await self._serve(router, router.admit(first.hello), context)
            return
        except Refusal as refusal:
            code, why = refusal.code, refusal.why
        except (DecodeError, SafetensorError, ValueError) as error:
            code, why = Code.INVALID_ARGUMENT, f"malformed message: {str(error).partition(chr(10))[0]}"
        if code is not Code.UNAVAILABLE:  # Those try again ten times a second.
            log.warning("refused a caller", peer=context.peer(), why=why)
        await context.abort(code, why)

    def _authenticate(self, context: _Call) -> None:
        offered = dict(context.invocation_metadata() or ()).get(TOKEN_HEADER, b"")
        if self._token and not (isinstance(offered, bytes) and hmac.compare_digest(offered, self._token.encode())):
            raise Refusal(Code.UNAUTHENTICATED, f"wrong or missing token; set {TOKEN_VARIABLE}")

    async def _serve(self, router: Router, connection: Connection, context: _Call) -> None:
        if connection.stream:  # The caller has given up on its old stream before we noticed.
            connection.stream.cancel()
        connection.stream = stream = asyncio.current_task()
        connection.broken_since = None
        connection.mailbox.rewind()
        writer = asyncio.create_task(self._write(router, connection, context))
        try:
            while (frame := await self._read(context)) is not None:
                router.wire_bytes += frame.ByteSize()
                router.receive(connection, frame)
        finally:
            writer.cancel()
            if connection.stream is stream:
                connection.stream, connection.broken_since = None, time.monotonic()

    async def _read(self, context: _Call) -> pb.Frame | None:
        return pb.Frame.FromString(raw) if isinstance(raw := await context.read(), bytes) else None

    async def _write(self, router: Router, connection: Connection, context: _Call) -> None:
        connection.on_post = (has_mail := asyncio.Event()).set
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The reader sees a break too.
            while True:
                has_mail.clear()
                raw = connection.mailbox.next_frame().SerializeToString()
                router.wire_bytes += len(raw)
                await context.write(raw)
                if not connection.mailbox.has_unsent:
                    heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, has_mail.set)
                    await has_mail.wait()
                    heartbeat.cancel()
