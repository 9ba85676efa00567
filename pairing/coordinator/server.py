"""Runs a coordinator from opening its ports to closing them."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import structlog
from prometheus_client import CollectorRegistry, write_to_textfile

from pairing.attribution.trace_vote import open_voting_trace
from pairing.config.network import Address, Security, ServerOptions
from pairing.config.options import parse_duration
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.coordinator import web
from pairing.coordinator.barrier import StepBarrier
from pairing.coordinator.resuming import can_restart, resume
from pairing.coordinator.router import Router
from pairing.coordinator.service import Service
from pairing.coordinator.supervisor import WorkerSupervisor, shut_down_workers
from pairing.coordinator.watchdog import Watchdog
from pairing.errors import UsageError
from pairing.report.metrics import RunCollector
from pairing.report.result import result_json
from pairing.store.events import Failed, Started
from pairing.store.folder import Journal, RunFolder, check_unused
from pairing.store.state import RunState
from pairing.verdict.rules import judge

log = structlog.get_logger()
_TICK_SECONDS = 0.1
_TEXTFILE_SECONDS = 10
_PAGE_SECONDS = 2.5
_FINISHING_SECONDS = 5

Check = Callable[[], Failed | None]
Companion = Callable[[Journal, Address], AbstractContextManager[Check | None]]
"""Something that lives as long as the run, such as local workers or a progress bar."""


class Received(NamedTuple):
    name: str
    time: float


class StopSignals:
    """Collects the signals that ask the coordinator to stop, for it to read when that is safe."""

    def __init__(self) -> None:
        self.received: list[Received] = []
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            self._earlier_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        self.received.append(Received(signal.Signals(number).name, time.monotonic()))


@dataclass(frozen=True)
class Coordinator:
    started: Started
    server: ServerOptions
    listen: Address
    token: str
    out: Path | None
    security: Security = field(default_factory=Security)

    def run(self, *companions: Companion) -> Journal:
        if self.server.http_token and not self.token:
            raise UsageError(f"--http-token needs a token; set {TOKEN_VARIABLE}")
        if not self.server.resume:
            check_unused(self.out)
        if (textfile := self.server.textfile) and not textfile.parent.is_dir():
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
        server = self.server
        trace = open_voting_trace(server.trace) if server.trace else None
        service = Service(router := Router(self.started.roles), self.token)
        listener, http = web.bind(Address.parse(server.http, "--http"))
        address = service.bind(self.listen, self.security)
        if server.resume:
            journal = resume(server.resume, self.started, self.out)
        else:
            journal = Journal(RunFolder.create(self.out), self.started, result_json)
        state, path = journal.state, journal.folder.path
        supervisor = WorkerSupervisor(journal, router, server, trace)
        barrier, watchdog = supervisor.barrier, supervisor.watchdog
        registry = CollectorRegistry()
        registry.register(RunCollector(state, watchdog.liveness, server.name or path.resolve().name))
        site = web.Site(state, watchdog.liveness, registry, self.token if server.http_token else "")

        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.stop)
            stack.push_async_callback((await site.serve(listener)).cleanup)
            if server.textfile:
                stack.callback(asyncio.create_task(_keep_writing(server.textfile, registry)).cancel)
            log.info("listening", page=f"http://{http.for_others()}/", grpc=str(address), out=str(path))
            with ExitStack() as company:
                checks = [company.enter_context(companion(journal, address)) for companion in companions]
                await _supervise(barrier, watchdog, state, signals, [supervisor.inspect, *filter(None, checks)])
                restart = server.restarts > 0 and can_restart(state) and not signals.received
                await shut_down_workers(router, state, restart)
            if not restart:
                await self._linger(state, site, signals)
                return journal, None
        log.warning("restarting", why=judge(state).reason)
        again = server.model_copy(update={"resume": path, "restarts": server.restarts - 1, "http": str(http)})
        return journal, replace(self, server=again, listen=address, out=None)

    async def _linger(self, state: RunState, site: web.Site, signals: StopSignals) -> None:
        """Lets Prometheus, and a page that is open, fetch the last values."""
        seconds = _PAGE_SECONDS if time.monotonic() - site.last_viewed < _PAGE_SECONDS else 0
        if self.server.linger and not signals.received:
            log.info("ended; still serving", verdict=judge(state).verdict, linger=self.server.linger)
            seconds = parse_duration(self.server.linger)
        deadline, num_signals = time.monotonic() + seconds, len(signals.received)
        while time.monotonic() < deadline and len(signals.received) == num_signals:
            await asyncio.sleep(_TICK_SECONDS)


async def _supervise(
    barrier: StepBarrier, watchdog: Watchdog, state: RunState, signals: StopSignals, checks: list[Check]
) -> None:
    while not state.ended:
        await asyncio.sleep(_TICK_SECONDS)
        watchdog.allow_for_own_pause()
        if signals.received:
            _stop(barrier, signals)
        elif failed := next(filter(None, (check() for check in [*checks, watchdog.inspect])), None):
            barrier.fail(failed)


def _stop(barrier: StepBarrier, signals: StopSignals) -> None:
    """After its last step a run gets a moment to reach its verdict, unless it is told again to stop."""
    name, received = signals.received[0]
    may_finish = len(signals.received) == 1 and time.monotonic() < received + _FINISHING_SECONDS
    if not (barrier.has_done_the_last_step and may_finish):
        barrier.end(None if barrier.has_finished else f"stopped by {name}")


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
