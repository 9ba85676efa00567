"""What a coordinator's ports serve, and the usual case of that: a pair, from its first worker to its shutdown."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from pairing.attribution.attributions import Attribution
from pairing.builtin.job_workload import StateChecked
from pairing.compare.trace import Trace
from pairing.config.network import ServerOptions
from pairing.errors import USAGE_EXIT_CODE
from pairing.pair.coordinator.router import Connection, PeerId, Router
from pairing.pair.coordinator.supervisor import WorkerSupervisor
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.verdict.evidence import Voted
from pairing.record import Event
from pairing.report.liveness import Liveness
from pairing.report.summary import headline_of
from pairing.store.events import Failed, Replayed
from pairing.store.folder import Journal
from pairing.store.state import RunState
from pairing.verdict.judgement import Judgement, is_out_of_service
from pairing.verdict.rules import judge, rules_of

TICK_SECONDS = 0.1
_FINISHING_SECONDS = 5

Check = Callable[[], Failed | None]
Stops = list[tuple[str, float]]
"""The name and time of each signal that has asked the coordinator to stop. It reads them when that is safe."""


class Run(Protocol):
    def router_for(self, hello: pb.Hello) -> Router: ...

    def liveness(self) -> Liveness: ...

    async def supervise(self, signals: Stops, checks: Sequence[Check]) -> None:
        """Returns when the run has ended."""

    async def shut_down(self, restart: bool) -> None:
        """Tells every worker the verdict, or to connect again, and gives them a moment to hang up."""


def end_of(state: RunState, host: str, judgement: Judgement, *, is_about_it: bool, restart: bool = False) -> pb.End:
    problem, culprit = rules_of(state).usage_problem, judgement.culprit
    return pb.End(
        exit_code=USAGE_EXIT_CODE if problem else judgement.exit_code,
        headline=problem or f"{headline_of(state, host, judgement.word, judgement.action)}\n{judgement.reason}",
        restart=restart,
        is_culprit=bool(is_about_it and culprit and not state.injected and is_out_of_service(state, culprit)),
    )


def _ends(router: Router, state: RunState, restart: bool = False) -> Iterator[tuple[Connection, pb.End]]:
    judgement = judge(state)
    culprit, host = judgement.culprit, rules_of(state).hosts(judgement)
    for peer_id, connection in router.connections.items():
        is_about_it = bool(culprit and culprit.role is peer_id.role and connection.hello.host in culprit.hosts)
        yield connection, end_of(state, host, judgement, is_about_it=is_about_it, restart=restart)


async def shut_down_workers(router: Router, state: RunState, restart: bool) -> None:
    router.is_closing = True
    for connection, end in _ends(router, state, restart):
        connection.post(pb.Message(end=end))
    await router.wait_for_hang_ups()


class PairedRun:
    """An unpaired run is one with the reference alone."""

    def __init__(self, journal: Journal, options: ServerOptions, trace: Trace | None = None) -> None:
        self._state, self._router = journal.state, Router(journal.state.kind.roles)
        self._supervisor = WorkerSupervisor(journal, self._router, options, trace)
        self._told: dict[PeerId, pb.End] = {}
        journal.watchers.append(self._tell_what_stands)

    def router_for(self, hello: pb.Hello) -> Router:
        return self._router

    def liveness(self) -> Liveness:
        return self._supervisor.watchdog.liveness()

    async def supervise(self, signals: Stops, checks: Sequence[Check]) -> None:
        supervisor = self._supervisor
        checks = [supervisor.inspect, *checks, supervisor.watchdog.inspect]
        while not self._state.ended:
            await asyncio.sleep(TICK_SECONDS)
            supervisor.watchdog.allow_for_own_pause()
            if signals:
                self._stop(signals)
            elif failed := next(filter(None, (check() for check in checks)), None):
                supervisor.barrier.fail(failed)

    async def shut_down(self, restart: bool) -> None:
        await shut_down_workers(self._router, self._state, restart)

    def _tell_what_stands(self, event: Event) -> None:
        """If this process is killed, the evidence so far decides. A worker must know it, or it would leave no mark."""
        if not isinstance(event, Replayed | StateChecked | Voted | Attribution):
            return
        for connection, end in _ends(self._router, self._state.as_if_killed()):
            told = self._told.get(connection.peer_id, pb.End())
            if connection.is_worker and (end.is_culprit or told.is_culprit) and end != told:
                self._told[connection.peer_id] = end
                connection.post(pb.Message(end_if_lost=end))

    def _stop(self, signals: Stops) -> None:
        """After its last step a run gets a moment to reach its verdict, unless it is told again to stop."""
        barrier, (name, received) = self._supervisor.barrier, signals[0]
        may_finish = len(signals) == 1 and time.monotonic() < received + _FINISHING_SECONDS
        if not (barrier.has_done_the_last_step and may_finish):
            barrier.end(None if barrier.has_finished else f"stopped by {name}")
