"""Notices a worker or rank that is gone or stuck. One that is merely slow still shows progress."""

import time

from pairing.attribution.attributions import attributions_of
from pairing.config.network import ServerOptions
from pairing.config.options import parse_duration
from pairing.errors import Failure
from pairing.pair.coordinator.barrier import StepBarrier
from pairing.pair.coordinator.router import Connection, Router
from pairing.pair.protocol.wire import HEARTBEAT_SECONDS
from pairing.probe.keys import Role
from pairing.report.liveness import Liveness
from pairing.store.events import Failed
from pairing.store.state import RunState

SILENT_SECONDS = 3 * HEARTBEAT_SECONDS
# Loading a model, perhaps from a hub, shows no progress, so it gets this long whatever the timeout.
LOADING_SECONDS = 1800


class Watchdog:
    def __init__(self, router: Router, barrier: StepBarrier, state: RunState, options: ServerOptions) -> None:
        self._router, self._barrier, self._state = router, barrier, state
        self._timeout, self._reconnect = parse_duration(options.timeout), parse_duration(options.reconnect)
        self._awake, self._loading_seconds = time.monotonic(), 0.0

    def allow_for_own_pause(self) -> None:
        now = time.monotonic()
        paused, self._awake = now - self._awake, now
        if not (self._router.missing_roles() or self._barrier.has_begun):
            self._loading_seconds += paused
        if paused > max(self._timeout, SILENT_SECONDS):  # The workers have given up, or are about to.
            self._barrier.end(f"the coordinator itself was frozen for {paused:.0f} s, longer than --timeout")
        elif paused > HEARTBEAT_SECONDS:
            self._router.allow_for_pause(paused)

    def inspect(self) -> Failed | None:
        """What ends the run."""
        for connection in self._needed():
            if connection.broken_since and time.monotonic() - connection.broken_since > self._reconnect:
                return _failed(Failure.LOST, connection, "was lost: its connection broke and did not come back")
        if time.monotonic() - self._router.progressed <= self._timeout:
            return None
        for role in self._router.missing_roles():
            return Failed(failure=Failure.STALLED, role=role, detail=f"did not join within {self._timeout:g} s")
        return self._silent() or self._stuck(self._timeout)

    def liveness(self) -> Liveness:
        """What the page shows, long before the run is given up."""
        usual = self._state.training.latest_step_seconds
        limit = max(5 * HEARTBEAT_SECONDS, 3 * usual)
        trouble = None if self._state.ended else self._silent() or self._not_back() or self._stuck(limit)
        nodes: dict[str, str] = {role: self._doing(role) for role in self._state.kind.roles}
        if not trouble:
            return Liveness(is_alive=True, nodes=nodes)
        # A worker's own process takes no part in a step. A rank that was silent too would have been named first.
        if trouble.rank is None and nodes[trouble.role] == "running" and not self._stuck(limit):
            going_on = "Its ranks go on, but the run cannot end without it."
            return Liveness(True, nodes=nodes, warning=f"The {trouble.role}'s worker {trouble.detail}. {going_on}")
        who = f"The {trouble.role}" + ("" if trouble.rank is None else f"'s rank {trouble.rank}")
        return Liveness(True, f"{who} {trouble.detail}.", nodes | {trouble.role: "stalled"})

    def _not_back(self) -> Failed | None:
        """After a restart, a side that is missing was there before. The one that had stalled is named first."""
        missing, stopped_by = self._router.missing_roles(), self._state.interruptions[-1:]
        if stopped_by:
            for role in [each.role for each in stopped_by if each and each.role in missing] or missing:
                return Failed(failure=Failure.STALLED, role=role, detail="has not joined again since the run resumed")
        return None

    def _doing(self, role: Role) -> str:
        if role in self._router.missing_roles():
            return "not joined"
        if self._router.missing_roles():
            return "waiting for the other side"
        if attributions_of(self._state).under_way:
            return "attributing"
        return "finishing" if self._barrier.has_released_ranks else "running" if self._barrier.has_begun else "loading"

    def _needed(self) -> list[Connection]:
        connections = self._router.connections.values()
        return [each for each in connections if each.is_worker or self._needs_ranks()]

    def _needs_ranks(self) -> bool:
        """A script's are needed again once its logged rerun has come to the mismatch."""
        return not self._barrier.has_released_ranks or self._barrier.attribution.is_testing

    def _silent(self) -> Failed | None:
        now = time.monotonic()
        if not (silent := [connection for connection in self._needed() if now - connection.heard > SILENT_SECONDS]):
            return None
        connection = min(silent, key=lambda connection: (connection.is_worker, connection.heard))
        return _failed(Failure.STALLED, connection, f"has been frozen or cut off for {now - connection.heard:.0f} s")

    def _stuck(self, limit: float) -> Failed | None:
        barrier, idle = self._barrier, time.monotonic() - self._router.progressed
        is_loading = not any(connection.progress for connection in self._needed()) or not self._needs_ranks()
        allowance = LOADING_SECONDS if is_loading else 0
        if self._state.workload.joins_rank_by_rank:  # One may be waiting. A rerun takes as long to load as it did.
            allowance = 0
            limit += 0 if self._needs_ranks() else 2 * self._loading_seconds
        limit += barrier.attribution.seconds_granted
        if idle <= max(limit, allowance) or not self._needed():
            return None
        for role, rank in barrier.missing_ranks():
            detail = f"has not come to its first probe, and others have waited for {idle:.0f} s"
            return Failed(failure=Failure.STALLED, role=role, rank=rank, detail=detail)
        # The others are waiting for the rank that is furthest behind.
        last = min(self._needed(), key=lambda each: (each.is_worker, barrier.is_waiting(each.peer_id), each.progress))
        return _failed(Failure.STALLED, last, f"has made no progress for {idle:.0f} s")


def _failed(failure: Failure, connection: Connection, detail: str) -> Failed:
    where = f"; its last probe was {connection.position}" if connection.position else ""
    return Failed(failure=failure, role=connection.peer_id.role, rank=connection.peer_id.rank, detail=detail + where)
