"""The coordinator's read-only HTTP side."""

import socket

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from pairing.job.errors import file_errors
from pairing.protocol.wire import Address


def bind(address: Address) -> tuple[socket.socket, Address]:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with file_errors(f"--http {address}"):
        listener = socket.create_server((address.host, address.port), family=family)
    return listener, Address(address.host, listener.getsockname()[1])


async def serve(listener: socket.socket, registry: CollectorRegistry) -> web.AppRunner:
    async def metrics(_: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(registry), headers={"Content-Type": content_type})

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner
