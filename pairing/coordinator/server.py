"""Runs a coordinator from its first port to its last word."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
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
from pairing.coordinator.seats import Who
from pairing.coordinator.service import Service
from pairing.coordinator.stop_signals import StopSignals
from pairing.coordinator.watchdog import Watchdog
from pairing.job.errors import UsageError
from pairing.job.options import parse_duration
from pairing.protocol import pairing_pb2 as pb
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
_FINISHING_SECONDS = 5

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
        with StopSignals() as signals:
            while attempt:
                journal, attempt = asyncio.run(attempt._run(companions, signals))
        return journal

    async def _run(
        self, companions: tuple[Companion, ...], signals: StopSignals
    ) -> "tuple[Journal, Coordinator | None]":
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

        def on_message(who: Who, message: pb.Message) -> None:
            watchdog.allow_for_own_pause()
            crew.on_message(who, message)

        service.on_seated, service.on_message = crew.on_seated, on_message
        registry = CollectorRegistry()
        registry.register(RunCollector(state, watchdog.pulse, hosting.name or path.resolve().name))
        site = web.Site(state, watchdog.pulse, registry, self.token if hosting.http_token else "")

        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.stop)
            stack.push_async_callback((await site.serve(listener)).cleanup)
            if hosting.textfile:
                stack.callback(asyncio.create_task(_keep_writing(hosting.textfile, registry)).cancel)
            log.info("listening", page=f"http://{http.for_others()}/", grpc=str(address), out=str(path))
            with ExitStack() as company:
                checks = [company.enter_context(companion(journal, address)) for companion in companions]
                await _supervise(referee, watchdog, state, signals, [crew.inspect, *filter(None, checks)])
                restart = hosting.restarts > 0 and can_restart(state) and not signals.received
                await say_farewell(service, state, restart)
            if not restart:
                await self._linger(state, site, signals)
                return journal, None
        log.warning("restarting", why=judge(state).reason)
        again = hosting.model_copy(update={"resume": path, "restarts": hosting.restarts - 1, "http": str(http)})
        return journal, replace(self, hosting=again, listen=address, out=None)

    async def _linger(self, state: RunState, site: web.Site, signals: StopSignals) -> None:
        """Lets Prometheus, and a page that is open, fetch the last values."""
        seconds = _PAGE_SECONDS if time.monotonic() - site.last_viewed < _PAGE_SECONDS else 0
        if self.hosting.linger and not signals.received:
            log.info("ended; still serving", verdict=judge(state).verdict, linger=self.hosting.linger)
            seconds = parse_duration(self.hosting.linger)
        deadline, num_signals = time.monotonic() + seconds, len(signals.received)
        while time.monotonic() < deadline and len(signals.received) == num_signals:
            await asyncio.sleep(_TICK_SECONDS)


async def _supervise(
    referee: Referee, watchdog: Watchdog, state: RunState, signals: StopSignals, checks: list[Check]
) -> None:
    while not state.ended:
        await asyncio.sleep(_TICK_SECONDS)
        watchdog.allow_for_own_pause()
        if signals.received:
            _stop(referee, signals)
        elif failed := next(filter(None, (check() for check in [*checks, watchdog.inspect])), None):
            referee.fail(failed)


def _stop(referee: Referee, signals: StopSignals) -> None:
    """After its last step a run gets a moment to reach its verdict, unless it is told again to stop."""
    name, received = signals.received[0]
    may_finish = len(signals.received) == 1 and time.monotonic() < received + _FINISHING_SECONDS
    if not (referee.has_done_the_last_step and may_finish):
        referee.end(referee.cut_short if referee.has_finished else f"stopped by {name}")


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
