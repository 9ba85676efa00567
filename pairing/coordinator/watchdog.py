"""Notices a worker or rank that is gone or stuck. One that is merely slow still shows progress."""

from dataclasses import dataclass

from pairing.coordinator.referee import Referee
from pairing.coordinator.seats import Seat, Who
from pairing.job.keys import Role
from pairing.protocol.wire import HEARTBEAT_SECONDS
from pairing.results.events import Failed, Failure

SILENT_SECONDS = 3 * HEARTBEAT_SECONDS
# Loading a model, perhaps from a hub, shows no progress, so it gets this long whatever the timeout.
_LOADING_SECONDS = 1800


@dataclass(frozen=True)
class Watchdog:
    roles: tuple[Role, ...]
    timeout_seconds: float
    reconnect_seconds: float

    def inspect(self, seats: dict[Who, Seat], referee: Referee, progressed: float, now: float) -> Failed | None:
        needed = [seat for seat in seats.values() if seat.who.rank is None or not referee.has_released_ranks]
        for seat in needed:
            if seat.broken_since and now - seat.broken_since > self.reconnect_seconds:
                return _failed(Failure.LOST, seat, "was lost: its connection broke and did not come back")
        if now - progressed <= self.timeout_seconds:
            return None

        stalled = f"for {self.timeout_seconds:g} s"
        for role in self.roles:
            if Who(role) not in seats:
                return Failed(failure=Failure.STALLED, role=role, detail=f"did not join within {stalled[4:]}")
        if silent := [seat for seat in needed if now - seat.heard > SILENT_SECONDS]:
            seat = min(silent, key=lambda seat: (seat.who.rank is None, seat.heard))
            return _failed(Failure.STALLED, seat, f"has been frozen or cut off {stalled}")
        is_loading = not referee.has_begun or referee.has_released_ranks
        if is_loading and now - progressed <= _LOADING_SECONDS:
            return None
        # Everyone else is waiting for the rank that is furthest behind. A suspect waits for its reference.
        seat = min(needed, key=lambda seat: (seat.who.rank is None, referee.is_waiting(seat.who), seat.progress))
        return _failed(Failure.STALLED, seat, f"has made no progress {stalled}")


def _failed(failure: Failure, seat: Seat, detail: str) -> Failed:
    where = f"; its last probe was {seat.position}" if seat.position else ""
    return Failed(failure=failure, role=seat.who.role, rank=seat.who.rank, detail=detail + where)
