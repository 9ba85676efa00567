"""Runs a coordinator from its first port to its last word."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import structlog
from prometheus_client import CollectorRegistry

from pairing.coordinator import web
from pairing.coordinator.metrics import RunCollector
from pairing.coordinator.options import Hosting
from pairing.coordinator.referee import Referee
from pairing.coordinator.seats import Seat
from pairing.coordinator.service import Service
from pairing.coordinator.watchdog import Watchdog
from pairing.job.errors import USAGE_EXIT_CODE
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


class Companion(Protocol):
    """Something that lives as long as the run, such as local workers or a progress bar."""

    def __call__(self, journal: Journal, address: Address, /) -> AbstractContextManager["Check | None"]: ...


Check = Callable[[], Failed | None]


@dataclass(frozen=True)
class Coordinator:
    started: Started
    hosting: Hosting
    listen: Address
    token: str
    out: Path | None

    def run(self, *companions: Companion) -> Journal:
        return asyncio.run(self._run(companions))

    async def _run(self, companions: tuple[Companion, ...]) -> Journal:
        check_unused(self.out)
        witness = open_witness(self.hosting.trace) if self.hosting.trace else None
        service = Service(self.started.roles, self.token)
        listener, http = web.bind(Address.parse(self.hosting.http, "--http"))
        address = service.bind(self.listen)
        journal = Journal(RunFolder.create(self.out), self.started)
        referee = Referee(
            journal, lambda who, message: service.seats[who].post(message), lambda: service.wire_bytes, witness
        )
        service.on_seated = lambda seat: self._welcome(seat, referee)
        service.on_message = referee.on_message
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # Respects nohup.
                asyncio.get_running_loop().add_signal_handler(number, referee.end, f"stopped by {number.name}")

        registry = CollectorRegistry()
        registry.register(RunCollector(journal.state, self.hosting.name or journal.folder.path.resolve().name))
        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.server.stop, None)
            stack.push_async_callback((await web.serve(listener, registry)).cleanup)
            log.info("listening", grpc=str(address), http=f"http://{http}/", out=str(journal.folder.path))
            checks = [stack.enter_context(companion(journal, address)) for companion in companions]
            await self._supervise(service, referee, journal.state, [check for check in checks if check])
            await _say_farewell(service, journal.state)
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

    async def _supervise(self, service: Service, referee: Referee, state: RunState, checks: list[Check]) -> None:
        limits = parse_duration(self.hosting.timeout), parse_duration(self.hosting.reconnect)
        watchdog = Watchdog(self.started.roles, *limits)
        checks = [
            *checks,
            lambda: watchdog.inspect(service.seats, referee, service.progressed, time.monotonic()),
        ]
        while not state.ended:
            await asyncio.sleep(_TICK_SECONDS)
            if failed := next(filter(None, (check() for check in checks)), None):
                referee.fail(failed)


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
