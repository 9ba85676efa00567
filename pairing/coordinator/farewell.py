"""The coordinator's last word to each worker."""

import asyncio
import time

from pairing.coordinator.service import Service
from pairing.job.errors import USAGE_EXIT_CODE
from pairing.protocol import pairing_pb2 as pb
from pairing.results.state import RunState
from pairing.results.summary import headline
from pairing.results.verdict import judge

_FAREWELL_SECONDS = 3


async def say_farewell(service: Service, state: RunState, restart: bool) -> None:
    """Tells every worker the verdict, or to dial again, and gives them a moment to hang up."""
    service.is_closing = True
    judgement, problem = judge(state), state.usage_problem
    culprit = judgement.culprit
    # In a script, a branch on the clock can look the same as a fault that is seen once.
    if state.injected or (culprit and culprit.seen_once and state.is_script):
        culprit = None
    for who, seat in service.seats.items():
        end = pb.End(
            exit_code=USAGE_EXIT_CODE if problem else judgement.exit_code,
            headline=problem or f"{headline(state)}\n{judgement.reason}",
            restart=restart,
            is_culprit=bool(culprit and culprit.role is who.role and seat.hello.host in culprit.hosts),
        )
        seat.post(pb.Message(end=end))
    deadline = time.monotonic() + _FAREWELL_SECONDS
    while any(seat.stream for seat in service.seats.values()) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
