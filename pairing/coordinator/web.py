"""The coordinator's read-only HTTP side: the live page, its data, and the metrics."""

import asyncio
import hmac
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from pairing.config.network import Address
from pairing.errors import file_errors
from pairing.report.liveness import Liveness
from pairing.report.page import live_page, plotly_script, report_page
from pairing.report.status import Status, read_run
from pairing.report.view import view_of
from pairing.store.folder import Journal


def bind(address: Address) -> tuple[socket.socket, Address]:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with file_errors(f"--http {address}"):
        listener = socket.create_server((address.host, address.port), family=family)
    return listener, Address(address.host, listener.getsockname()[1])


class Site:
    def __init__(
        self, journal: Journal, liveness: Callable[[], Liveness], registry: CollectorRegistry, token: str
    ) -> None:
        """With a `token`, every route but /healthz needs it, as a bearer token or as a password."""
        self._state, self._liveness, self._registry, self._token = journal.state, liveness, registry, token
        self._folder, self._has_ended = journal.folder.path.resolve(), asyncio.Event()
        self.last_viewed = -float("inf")

    async def serve(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        routes: dict[str, Handler] = {
            "/": self._page,
            "/plotly.js": self._plotly,
            "/view": self._view,
            "/last-view": self._last_view,
            "/pairings/{number}/report.html": self._pairing,
            "/status": self._status,
            "/metrics": self._metrics,
            "/healthz": self._health,
        }
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return runner

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        header = request.headers.get("Authorization", "")
        offered = header.removeprefix("Bearer ")
        with suppress(ValueError):
            offered = BasicAuth.decode(header, encoding="utf-8").password
        is_open = not self._token or request.path == "/healthz"
        if not (is_open or hmac.compare_digest(offered.encode(errors="replace"), self._token.encode())):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="Pairing"'})
        return await handler(request)

    async def _page(self, _: web.Request) -> web.Response:
        return web.Response(text=live_page(), content_type="text/html")

    async def _pairing(self, request: web.Request) -> web.Response:
        for pairing in self._state.sweep.pairings if self._state.sweep else ():
            if str(pairing.number) == request.match_info["number"]:
                folder = self._folder / pairing.folder
                return web.Response(text=report_page(view_of(*read_run(folder), folder)), content_type="text/html")
        raise web.HTTPNotFound

    async def _plotly(self, _: web.Request) -> web.Response:
        return web.Response(
            text=plotly_script(), content_type="text/javascript", headers={"Cache-Control": "max-age=3600"}
        )

    async def _view(self, _: web.Request) -> web.Response:
        self.last_viewed = time.monotonic()
        return web.json_response(view_of(self._state, self._liveness(), self._folder))

    async def _last_view(self, _: web.Request) -> web.Response:
        """A tab in the background may not poll for a minute, so it also keeps this request open."""
        await self._has_ended.wait()
        return web.json_response(view_of(self._state, self._liveness(), self._folder))

    async def tell_the_end(self) -> None:
        self._has_ended.set()
        await asyncio.sleep(0)

    async def _status(self, _: web.Request) -> web.Response:
        return web.json_response(text=Status.of(self._state, self._liveness()).model_dump_json())

    async def _metrics(self, _: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": content_type})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")
