"""Notices a worker or rank that is gone or stuck. One that is merely slow still shows progress."""

import time

from pairing.coordinator.options import Hosting
from pairing.coordinator.referee import Referee
from pairing.coordinator.seats import Seat
from pairing.coordinator.service import Service
from pairing.job.keys import Role
from pairing.job.options import parse_duration
from pairing.protocol.wire import HEARTBEAT_SECONDS
from pairing.results.events import Failed, Failure
from pairing.results.state import RunState
from pairing.results.view import Pulse

_SILENT_SECONDS = 3 * HEARTBEAT_SECONDS
# Loading a model, perhaps from a hub, shows no progress, so it gets this long whatever the timeout.
_LOADING_SECONDS = 1800


class Watchdog:
    def __init__(self, service: Service, referee: Referee, state: RunState, hosting: Hosting) -> None:
        self._service, self._referee, self._state = service, referee, state
        self._timeout, self._reconnect = parse_duration(hosting.timeout), parse_duration(hosting.reconnect)
        self._awake = time.monotonic()

    def allow_for_own_pause(self) -> None:
        """A coordinator that was frozen has heard nothing meanwhile, and that is no worker's fault."""
        now = time.monotonic()
        paused, self._awake = now - self._awake, now
        if paused > max(self._timeout, _SILENT_SECONDS):  # The workers have given up, or are about to.
            self._referee.end(f"the coordinator itself was frozen for {paused:.0f} s, longer than --timeout")
        elif paused > HEARTBEAT_SECONDS:
            self._service.progressed = min(self._service.progressed + paused, now)
            for seat in self._service.seats.values():
                seat.heard = min(seat.heard + paused, now)
                seat.broken_since = seat.broken_since and min(seat.broken_since + paused, now)

    def inspect(self) -> Failed | None:
        """What ends the run."""
        for seat in self._needed():
            if seat.broken_since and time.monotonic() - seat.broken_since > self._reconnect:
                return _failed(Failure.LOST, seat, "was lost: its connection broke and did not come back")
        if time.monotonic() - self._service.progressed <= self._timeout:
            return None
        for role in self._service.missing_roles():
            return Failed(failure=Failure.STALLED, role=role, detail=f"did not join within {self._timeout:g} s")
        return self._silent() or self._stuck(self._timeout)

    def pulse(self) -> Pulse:
        """What the page shows, long before the run is given up."""
        usual = self._state.last_step.seconds if self._state.last_step else 0
        trouble = None if self._state.ended else self._silent() or self._stuck(max(5 * HEARTBEAT_SECONDS, 3 * usual))
        nodes = {role: self._doing(role) for role in self._state.started.roles}
        if not trouble:
            return Pulse(is_alive=True, nodes=nodes)
        who = f"The {trouble.role}" + ("" if trouble.rank is None else f"'s rank {trouble.rank}")
        return Pulse(True, f"{who} {trouble.detail}.", nodes | {trouble.role: "stalled"})

    def _doing(self, role: Role) -> str:
        if role in self._service.missing_roles():
            return "not joined"
        return "finishing" if self._referee.has_released_ranks else "running" if self._referee.has_begun else "loading"

    def _needed(self) -> list[Seat]:
        seats = self._service.seats.values()
        return [seat for seat in seats if seat.who.rank is None or not self._referee.has_released_ranks]

    def _silent(self) -> Failed | None:
        now = time.monotonic()
        if not (silent := [seat for seat in self._needed() if now - seat.heard > _SILENT_SECONDS]):
            return None
        seat = min(silent, key=lambda seat: (seat.who.rank is None, seat.heard))
        return _failed(Failure.STALLED, seat, f"has been frozen or cut off for {now - seat.heard:.0f} s")

    def _stuck(self, limit: float) -> Failed | None:
        referee, idle = self._referee, time.monotonic() - self._service.progressed
        is_loading = not any(seat.progress for seat in self._needed()) or referee.has_released_ranks
        if idle <= max(limit, _LOADING_SECONDS * is_loading) or not self._needed():
            return None
        # Everyone else is waiting for the rank that is furthest behind.
        seat = min(
            self._needed(), key=lambda seat: (seat.who.rank is None, referee.is_waiting(seat.who), seat.progress)
        )
        return _failed(Failure.STALLED, seat, f"has made no progress for {idle:.0f} s")


def _failed(failure: Failure, seat: Seat, detail: str) -> Failed:
    where = f"; its last probe was {seat.position}" if seat.position else ""
    return Failed(failure=failure, role=seat.who.role, rank=seat.who.rank, detail=detail + where)
