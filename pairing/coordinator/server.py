"""Runs a coordinator from its first port to its last word."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog
from prometheus_client import CollectorRegistry, write_to_textfile

from pairing.coordinator import web
from pairing.coordinator.crew import Crew
from pairing.coordinator.farewell import say_farewell
from pairing.coordinator.metrics import RunCollector
from pairing.coordinator.options import Hosting
from pairing.coordinator.referee import Referee
from pairing.coordinator.resuming import can_restart, resume
from pairing.coordinator.service import Service
from pairing.coordinator.watchdog import Watchdog
from pairing.job.errors import UsageError
from pairing.job.options import parse_duration
from pairing.protocol.security import Security
from pairing.protocol.wire import TOKEN_VARIABLE, Address
from pairing.results.events import Failed, Started
from pairing.results.journal import Journal
from pairing.results.state import RunState
from pairing.results.store import RunFolder, check_unused
from pairing.results.verdict import judge
from pairing.results.witness import open_witness

log = structlog.get_logger()
_TICK_SECONDS = 0.1
_TEXTFILE_SECONDS = 10
_PAGE_SECONDS = 2.5

Check = Callable[[], Failed | None]
Companion = Callable[[Journal, Address], AbstractContextManager[Check | None]]
"""Something that lives as long as the run, such as local workers or a progress bar."""


@dataclass(frozen=True)
class Coordinator:
    started: Started
    hosting: Hosting
    listen: Address
    token: str
    out: Path | None
    security: Security = field(default_factory=Security)

    def run(self, *companions: Companion) -> Journal:
        if self.hosting.http_token and not self.token:
            raise UsageError(f"--http-token needs a token; set {TOKEN_VARIABLE}")
        if not self.hosting.resume:
            check_unused(self.out)
        if (textfile := self.hosting.textfile) and not textfile.parent.is_dir():
            raise UsageError(f"--textfile {textfile}: there is no folder {textfile.parent}")
        attempt: Coordinator | None = self
        while attempt:
            journal, attempt = asyncio.run(attempt._run(companions))
        return journal

    async def _run(self, companions: tuple[Companion, ...]) -> "tuple[Journal, Coordinator | None]":
        """Returns the run as it ended, and the coordinator that is to resume it, if any."""
        hosting = self.hosting
        witness = open_witness(hosting.trace) if hosting.trace else None
        service = Service(self.started.roles, self.token)
        listener, http = web.bind(Address.parse(hosting.http, "--http"))
        address = service.bind(self.listen, self.security)
        if hosting.resume:
            journal = resume(hosting.resume, self.started, self.out)
        else:
            journal = Journal(RunFolder.create(self.out), self.started)
        state, path = journal.state, journal.folder.path
        referee = Referee(journal, service, witness)
        crew, watchdog = Crew(journal, service, referee, hosting), Watchdog(service, referee, state, hosting)
        service.on_seated, service.on_message = crew.on_seated, crew.on_message
        registry = CollectorRegistry()
        registry.register(RunCollector(state, watchdog.pulse, hosting.name or path.resolve().name))
        site = web.Site(state, watchdog.pulse, registry, self.token if hosting.http_token else "")
        signalled = _end_on_signals(referee)

        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.server.stop, None)
            stack.push_async_callback((await site.serve(listener)).cleanup)
            if hosting.textfile:
                stack.callback(asyncio.create_task(_keep_writing(hosting.textfile, registry)).cancel)
            log.info("listening", page=f"http://{http.for_others()}/", grpc=str(address), out=str(path))
            with ExitStack() as company:
                checks = [company.enter_context(companion(journal, address)) for companion in companions]
                await _supervise(referee, state, [crew.inspect, *filter(None, checks), watchdog.inspect])
                restart = hosting.restarts > 0 and can_restart(state) and not signalled.is_set()
                await say_farewell(service, state, restart)
            if not restart:
                await self._linger(state, site, signalled)
                return journal, None
        log.warning("restarting", why=judge(state).reason)
        again = hosting.model_copy(update={"resume": path, "restarts": hosting.restarts - 1, "http": str(http)})
        return journal, replace(self, hosting=again, listen=address, out=None)

    async def _linger(self, state: RunState, site: web.Site, signalled: asyncio.Event) -> None:
        """Lets Prometheus, and a page that is open, fetch the last values."""
        seconds = _PAGE_SECONDS if time.monotonic() - site.last_viewed < _PAGE_SECONDS else 0
        if self.hosting.linger and not signalled.is_set():
            log.info("ended; still serving", verdict=judge(state).verdict, linger=self.hosting.linger)
            seconds = parse_duration(self.hosting.linger)
        signalled.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(signalled.wait(), seconds)


def _end_on_signals(referee: Referee) -> asyncio.Event:
    signalled = asyncio.Event()

    def end(number: signal.Signals) -> None:
        referee.end(f"stopped by {number.name}")
        signalled.set()

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        asyncio.get_running_loop().add_signal_handler(number, end, number)
    return signalled


async def _supervise(referee: Referee, state: RunState, checks: list[Check]) -> None:
    while not state.ended:
        await asyncio.sleep(_TICK_SECONDS)
        if failed := next(filter(None, (check() for check in checks)), None):
            referee.fail(failed)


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
