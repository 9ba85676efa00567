"""Runs a coordinator from opening its ports to closing them."""

import asyncio
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog
from prometheus_client import CollectorRegistry, write_to_textfile

from pairing.config.network import Address, Security, ServerOptions
from pairing.config.options import parse_duration
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError
from pairing.pair.coordinator import web
from pairing.pair.coordinator.resuming import can_restart, resume
from pairing.pair.coordinator.runs import TICK_SECONDS, Check, PairedRun, Run, Stops
from pairing.pair.coordinator.service import Service
from pairing.pair.coordinator.trace_vote import open_voting_trace
from pairing.report.liveness import REFRESH_SECONDS, Liveness, keep_liveness
from pairing.report.metrics import RunCollector
from pairing.report.result import result_json
from pairing.store.events import Started
from pairing.store.folder import Journal, RunFolder, check_unused
from pairing.store.state import RunState
from pairing.verdict.rules import judge

log = structlog.get_logger()
_TEXTFILE_SECONDS = 10
_PAGE_SECONDS = 2.5

RunContext = Callable[[Journal, Address], AbstractContextManager[Check | None]]
"""Something that lives as long as the run, such as local workers or a progress bar."""


@contextmanager
def _stop_signals() -> Iterator[Stops]:
    received: Stops = []
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            earlier = signal.signal(
                number, lambda got, _: received.append((signal.Signals(got).name, time.monotonic()))
            )
            stack.callback(signal.signal, number, earlier)
        yield received


@dataclass(frozen=True)
class Coordinator:
    started: Started
    server: ServerOptions
    listen: Address
    token: str
    out: Path | None
    security: Security = field(default_factory=Security)
    begin: Callable[[Journal], Run] | None = None
    """For a run that is no pair."""

    def run(self, *contexts: RunContext) -> Journal:
        if self.server.http_token and not self.token:
            raise UsageError(f"--http-token needs a token; set {TOKEN_VARIABLE}")
        if not self.server.resume:
            check_unused(self.out)
        if (textfile := self.server.textfile) and not textfile.parent.is_dir():
            raise UsageError(f"--textfile {textfile}: there is no folder {textfile.parent}")
        attempt: Coordinator | None = self
        with _stop_signals() as signals:
            while attempt:
                journal, attempt = asyncio.run(attempt._run(contexts, signals))
        return journal

    async def _run(self, contexts: tuple[RunContext, ...], signals: Stops) -> "tuple[Journal, Coordinator | None]":
        """Returns the run as it ended, and the coordinator that is to resume it, if any."""
        server = self.server
        trace = open_voting_trace(server.trace) if server.trace and not self.begin else None
        service = Service(self.token)
        listener, http = web.bind(Address.parse(server.http, "--http"))
        address = service.bind(self.listen, self.security)
        if server.resume:
            journal = resume(server.resume, self.started, self.out)
        else:
            journal = Journal(RunFolder.create(self.out), self.started, result_json)
        state, path = journal.state, journal.folder.path
        run = self.begin(journal) if self.begin else PairedRun(journal, server, trace)
        service.router_for, registry = run.router_for, CollectorRegistry()

        def liveness() -> Liveness:
            will_restart = bool(state.ended) and server.restarts > 0 and can_restart(state) and not signals
            return replace(run.liveness(), is_restarting=will_restart)

        registry.register(RunCollector(state, liveness, server.name or path.resolve().name))
        access = web.Access.of(http, self.token, is_strict=server.http_token)
        if access.open_routes and not self.security.token():
            log.warning(f"off loopback the page needs a token, so only /metrics can be read; set {TOKEN_VARIABLE}")
        site = web.Site(journal, liveness, registry, access)

        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.stop)
            stack.push_async_callback((await site.serve(listener)).cleanup)
            stack.callback(asyncio.create_task(_keep_storing(journal, liveness)).cancel)
            if server.textfile:
                stack.callback(asyncio.create_task(_keep_writing(server.textfile, registry)).cancel)
            log.info("listening", page=f"http://{http.for_others()}/", grpc=str(address), out=str(path))
            with ExitStack() as entered:
                checks = [entered.enter_context(context(journal, address)) for context in contexts]
                await run.supervise(signals, list(filter(None, checks)))
                restart = liveness().is_restarting
                keep_liveness(journal.folder, liveness() if restart else None)
                await run.shut_down(restart)
            if not restart:
                await self._linger(state, site, signals)
                return journal, None
        log.warning("restarting", why=judge(state).reason)
        again = server.model_copy(update={"resume": path, "restarts": server.restarts - 1, "http": str(http)})
        return journal, replace(self, server=again, listen=address, out=None)

    async def _linger(self, state: RunState, site: web.Site, signals: Stops) -> None:
        """Lets Prometheus, and a page that is open, fetch the last values."""
        await site.tell_the_end()
        seconds = _PAGE_SECONDS if time.monotonic() - site.last_viewed < _PAGE_SECONDS else 0
        if self.server.linger and not signals:
            log.info("ended; still serving", verdict=judge(state).verdict, linger=self.server.linger)
            seconds = parse_duration(self.server.linger)
        deadline, num_signals = time.monotonic() + seconds, len(signals)
        while time.monotonic() < deadline and len(signals) == num_signals:
            await asyncio.sleep(TICK_SECONDS)


async def _keep_storing(journal: Journal, liveness: Callable[[], Liveness]) -> None:
    while not journal.state.ended:
        keep_liveness(journal.folder, liveness())
        await asyncio.sleep(REFRESH_SECONDS)


async def _keep_writing(textfile: Path, registry: CollectorRegistry) -> None:
    def write() -> None:
        try:
            write_to_textfile(str(textfile), registry)
        except OSError as error:
            log.warning("cannot write the metrics", textfile=str(textfile), why=error.strerror)

    try:
        while True:
            write()
            await asyncio.sleep(_TEXTFILE_SECONDS)
    finally:
        write()
