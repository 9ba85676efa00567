"""The coordinator's read-only HTTP side: the live page, its data, and the metrics."""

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
from pairing.probe.keys import Phase
from pairing.report.page import live_page, plotly_script, report_page
from pairing.report.status import Liveness, Status, read_run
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
        self._folder = journal.folder.path
        self.last_viewed = -float("inf")

    async def serve(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        routes = {"/": self._page, "/plotly.js": self._plotly, "/view": self._view, "/status": self._status}
        routes |= {"/metrics": self._metrics, "/healthz": self._health, "/pairings/{number}/report.html": self._pairing}
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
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
                return web.Response(
                    text=report_page(*read_run(self._folder / pairing.folder)), content_type="text/html"
                )
        raise web.HTTPNotFound

    async def _plotly(self, _: web.Request) -> web.Response:
        return web.Response(
            text=plotly_script(), content_type="text/javascript", headers={"Cache-Control": "max-age=3600"}
        )

    async def _view(self, request: web.Request) -> web.Response:
        try:
            rank, phase = request.query.get("rank"), request.query.get("phase")
            filters = int(rank) if rank else None, Phase(phase) if phase else None
        except ValueError:
            raise web.HTTPBadRequest(text=f"rank is a number, and phase one of {', '.join(Phase)}\n") from None
        self.last_viewed = time.monotonic()
        return web.json_response(view_of(self._state, self._liveness(), *filters))

    async def _status(self, _: web.Request) -> web.Response:
        return web.json_response(text=Status.of(self._state, self._liveness()).model_dump_json())

    async def _metrics(self, _: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": content_type})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")
