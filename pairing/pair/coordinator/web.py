"""A run's read-only HTTP side: the live page, its data, and the metrics."""

import asyncio
import hmac
import json
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from pairing.config.network import Address
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import file_errors
from pairing.report.liveness import Liveness
from pairing.report.page import live_page, plotly_script
from pairing.report.page_data import inner_views, view_of
from pairing.report.run_view import view_for
from pairing.report.sharing import without_error_messages, without_output
from pairing.report.status import Status
from pairing.store.state import RunState

_OUTPUT_WITHHELD = "It may hold secrets or data, so it is not served without the token. See `pairing status RUN_DIR`."


def bind(address: Address) -> tuple[socket.socket, Address]:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with file_errors(f"--http {address}"):
        listener = socket.create_server((address.host, address.port), family=family)
    return listener, Address(address.host, listener.getsockname()[1])


@dataclass(frozen=True)
class Access:
    """Who may read what. The token comes as a bearer token or as a password."""

    token: str
    open_routes: tuple[str, ...] | None
    """Those that need no token. None for all."""

    @classmethod
    def of(cls, address: Address, token: str, *, is_strict: bool) -> "Access":
        if is_strict:
            return cls(token, ("/healthz",))
        return cls(token, None if address.is_loopback else ("/healthz", "/metrics"))

    def is_authenticated(self, request: web.Request) -> bool:
        header = request.headers.get("Authorization", "")
        offered = header.removeprefix("Bearer ")
        with suppress(ValueError):
            offered = BasicAuth.decode(header, encoding="utf-8").password
        return bool(self.token) and hmac.compare_digest(offered.encode(errors="replace"), self.token.encode())


class Site:
    """What a script printed or raised goes only to a caller with the token, since loopback is open to every user."""

    def __init__(
        self,
        state: RunState,
        folder: Path,
        liveness: Callable[[], Liveness],
        registry: CollectorRegistry,
        access: Access,
    ) -> None:
        self._state, self._liveness, self._registry, self._access = state, liveness, registry, access
        self._folder, self._has_ended = folder.resolve(), asyncio.Event()
        self._last_inner_views = cache(self._inner_views)
        self.last_viewed = -float("inf")

    async def serve(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        routes: dict[str, Handler] = {
            "/": self._page,
            "/plotly.js": self._plotly,
            "/view": self._view,
            "/last-view": self._last_view,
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
        open_routes = self._access.open_routes
        if not (open_routes is None or request.path in open_routes or self._access.is_authenticated(request)):
            text = f"This needs the coordinator's {TOKEN_VARIABLE}, as the password of any user name.\n"
            raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": 'Basic realm="Pairing"'})
        return await handler(request)

    async def _page(self, _: web.Request) -> web.Response:
        return web.Response(text=live_page(), content_type="text/html")

    async def _plotly(self, _: web.Request) -> web.Response:
        headers = {"Cache-Control": "max-age=3600"}
        return web.Response(text=plotly_script(), content_type="text/javascript", headers=headers)

    async def _view(self, request: web.Request) -> web.Response:
        self.last_viewed, is_trusted = time.monotonic(), self._access.is_authenticated(request)
        view = view_of(self._state, self._liveness(), self._folder)
        if not is_trusted:
            view["output"] = _OUTPUT_WITHHELD if view["output"] else ""
        names = view_for(self._state).inner_runs()
        if not view["is_over"]:
            view["inner"] = self._inner_views([each for each in names if each == request.query.get("of")], is_trusted)
        else:  # All of them, so that the page's links outlive this process.
            view["inner"] = self._last_inner_views(tuple(names), is_trusted)
        return self._json(request, json.dumps(view))

    def _inner_views(self, names: Sequence[str], is_trusted: bool) -> dict[str, dict[str, Any]]:
        return inner_views(self._folder, names, *(() if is_trusted else (without_output,)))

    async def _last_view(self, request: web.Request) -> web.Response:
        """A tab in the background may not poll for a minute, so it also keeps this request open."""
        await self._has_ended.wait()
        return await self._view(request)

    async def tell_the_end(self) -> None:
        self._has_ended.set()
        await asyncio.sleep(0)

    async def _status(self, request: web.Request) -> web.Response:
        status = Status.of(self._state, self._liveness(), with_output=self._access.is_authenticated(request))
        return self._json(request, status.model_dump_json())

    def _json(self, request: web.Request, text: str) -> web.Response:
        return web.json_response(text=text if self._access.is_authenticated(request) else without_error_messages(text))

    async def _metrics(self, _: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": content_type})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")
