"""Runs a coordinator from its first port to its last word."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog
from prometheus_client import CollectorRegistry, write_to_textfile

from pairing.coordinator import web
from pairing.coordinator.metrics import RunCollector
from pairing.coordinator.options import Hosting
from pairing.coordinator.referee import Referee
from pairing.coordinator.seats import Seat
from pairing.coordinator.service import Service
from pairing.coordinator.watchdog import Watchdog
from pairing.job.errors import USAGE_EXIT_CODE, UsageError
from pairing.job.options import parse_duration
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.wire import Address
from pairing.results.events import Failed, Started
from pairing.results.journal import Journal
from pairing.results.state import RunState
from pairing.results.store import RunFolder, check_unused
from pairing.results.summary import headline
from pairing.results.verdict import judge
from pairing.results.witness import open_witness

log = structlog.get_logger()
_TICK_SECONDS = 0.1
_FAREWELL_SECONDS = 3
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

    def run(self, *companions: Companion) -> Journal:
        check_unused(self.out)
        if (textfile := self.hosting.textfile) and not textfile.parent.is_dir():
            raise UsageError(f"--textfile {textfile}: there is no folder {textfile.parent}")
        return asyncio.run(self._run(companions))

    async def _run(self, companions: tuple[Companion, ...]) -> Journal:
        hosting = self.hosting
        witness = open_witness(hosting.trace) if hosting.trace else None
        service = Service(self.started.roles, self.token)
        listener, http = web.bind(Address.parse(hosting.http, "--http"))
        address = service.bind(self.listen)
        journal = Journal(RunFolder.create(self.out), self.started)
        referee = Referee(journal, service, witness)
        service.on_seated = lambda seat: self._welcome(seat, referee)
        service.on_message = referee.on_message
        watchdog = Watchdog(service, referee, journal.state, hosting)
        registry = CollectorRegistry()
        registry.register(
            RunCollector(journal.state, watchdog.pulse, hosting.name or journal.folder.path.resolve().name)
        )
        site = web.Site(journal.state, watchdog.pulse, registry, self.token if hosting.http_token else "")
        signalled = _end_on_signals(referee)

        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.server.stop, None)
            stack.push_async_callback((await site.serve(listener)).cleanup)
            if hosting.textfile:
                stack.callback(asyncio.create_task(_keep_writing(hosting.textfile, registry)).cancel)
            log.info("listening", page=f"http://{http}/", grpc=str(address), out=str(journal.folder.path))
            with ExitStack() as company:
                checks = [company.enter_context(companion(journal, address)) for companion in companions]
                await _supervise(referee, journal.state, [*filter(None, checks), watchdog.inspect])
                await _say_farewell(service, journal.state)
            await self._linger(journal.state, site, signalled)
        return journal

    def _welcome(self, seat: Seat, referee: Referee) -> None:
        if seat.who.rank is None:
            log.info("worker joined", role=seat.who.role.value, host=seat.hello.host)
            assignment = pb.Assignment(
                job=self.started.job.model_dump_json(),
                paired=len(self.started.roles) == 2,
                timeout_seconds=parse_duration(self.hosting.timeout),
                reconnect_seconds=parse_duration(self.hosting.reconnect),
            )
            seat.post(pb.Message(assignment=assignment))
            referee.on_worker(seat.who.role, seat.hello.scripted)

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


async def _say_farewell(service: Service, state: RunState) -> None:
    """Tells every worker the verdict, and gives them a moment to hang up."""
    problem = state.usage_problem
    end = pb.End(
        exit_code=USAGE_EXIT_CODE if problem else judge(state).exit_code,
        headline=problem or f"{headline(state)}\n{judge(state).reason}",
    )
    for seat in service.seats.values():
        seat.post(pb.Message(end=end))
    deadline = time.monotonic() + _FAREWELL_SECONDS
    while any(seat.stream for seat in service.seats.values()) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
