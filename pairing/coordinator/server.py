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
RunContext = Callable[[Journal, Address], AbstractContextManager[Check | None]]
"""Something that lives as long as the run, such as local workers or a progress bar."""


Stops = list[tuple[str, float]]
"""The name and time of each signal that has asked the coordinator to stop. It reads them when that is safe."""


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
        liveness, registry = supervisor.watchdog.liveness, CollectorRegistry()
        registry.register(RunCollector(state, liveness, server.name or path.resolve().name))
        site = web.Site(state, liveness, registry, self.token if server.http_token else "")

        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.stop)
            stack.push_async_callback((await site.serve(listener)).cleanup)
            if server.textfile:
                stack.callback(asyncio.create_task(_keep_writing(server.textfile, registry)).cancel)
            log.info("listening", page=f"http://{http.for_others()}/", grpc=str(address), out=str(path))
            with ExitStack() as entered:
                checks = [entered.enter_context(context(journal, address)) for context in contexts]
                await _supervise(supervisor, state, signals, [supervisor.inspect, *filter(None, checks)])
                restart = server.restarts > 0 and can_restart(state) and not signals
                await shut_down_workers(router, state, restart)
            if not restart:
                await self._linger(state, site, signals)
                return journal, None
        log.warning("restarting", why=judge(state).reason)
        again = server.model_copy(update={"resume": path, "restarts": server.restarts - 1, "http": str(http)})
        return journal, replace(self, server=again, listen=address, out=None)

    async def _linger(self, state: RunState, site: web.Site, signals: Stops) -> None:
        """Lets Prometheus, and a page that is open, fetch the last values."""
        seconds = _PAGE_SECONDS if time.monotonic() - site.last_viewed < _PAGE_SECONDS else 0
        if self.server.linger and not signals:
            log.info("ended; still serving", verdict=judge(state).verdict, linger=self.server.linger)
            seconds = parse_duration(self.server.linger)
        deadline, num_signals = time.monotonic() + seconds, len(signals)
        while time.monotonic() < deadline and len(signals) == num_signals:
            await asyncio.sleep(_TICK_SECONDS)


async def _supervise(supervisor: WorkerSupervisor, state: RunState, signals: Stops, checks: list[Check]) -> None:
    barrier, watchdog = supervisor.barrier, supervisor.watchdog
    while not state.ended:
        await asyncio.sleep(_TICK_SECONDS)
        watchdog.allow_for_own_pause()
        if signals:
            _stop(barrier, signals)
        elif failed := next(filter(None, (check() for check in [*checks, watchdog.inspect])), None):
            barrier.fail(failed)


def _stop(barrier: StepBarrier, signals: Stops) -> None:
    """After its last step a run gets a moment to reach its verdict, unless it is told again to stop."""
    name, received = signals[0]
    may_finish = len(signals) == 1 and time.monotonic() < received + _FINISHING_SECONDS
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
