"""One attribution as it runs: its record so far, its budget, and its requests to the testers.

Each part of the procedure is a generator. It yields requests, and is sent the answers once they are all in.
"""

import time
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from pairing.attribution.attributions import OperatorFindings
from pairing.attribution.requests import Parcel, Problem
from pairing.probe.keys import Role

CLEAN_TRIES = 5000
"""On each side. After this many with no difference, the fault counts as not reproduced."""
_ROUND_SECONDS = 1.0
_T = TypeVar("_T")
_Answer = TypeVar("_Answer", bound=Parcel)


class TesterId(NamedTuple):
    """Of a device with an `OperatorTester` beside it. In a pair, the number is a rank."""

    role: Role
    number: int


Steps = Generator[Mapping[TesterId, Parcel], Mapping[TesterId, Parcel], _T]


class Obstacle(Exception):
    """Ends an attribution. What it has found so far stands."""

    def __init__(self, why: str, *, points_to_software: bool = False) -> None:
        self.why, self.points_to_software = why, points_to_software


class Nondeterministic(Obstacle):
    pass


class RanksGone(Exception):
    """A script's launch has ended, so nothing more can be asked."""


def both_sides(number: int) -> list[TesterId]:
    return [TesterId(role, number) for role in Role]


def ask(requests: Mapping[TesterId, Parcel], kind: type[_Answer]) -> Steps[dict[TesterId, _Answer]]:
    answers = yield requests
    return {rank: expect(rank, answers[rank], kind) for rank in requests}


def ask_one(rank: TesterId, request: Parcel, kind: type[_Answer]) -> Steps[_Answer]:
    return (yield from ask({rank: request}, kind))[rank]


def expect(rank: TesterId, answer: Parcel, kind: type[_Answer]) -> _Answer:
    if isinstance(answer, kind):
        return answer
    if isinstance(answer, Problem) and answer.refused_by:
        raise Nondeterministic(f"{answer.refused_by} has no deterministic algorithm")
    detail = answer.detail if isinstance(answer, Problem) else "it answered out of turn"
    raise Obstacle(f"the {rank.role}'s rank {rank.number} could not run it again ({detail})")


_Found = TypeVar("_Found", bound=OperatorFindings)


class Progress(Generic[_Found]):
    def __init__(self, start: _Found, record: Callable[[_Found], object], budget_seconds: float) -> None:
        self.found, self._record, self._budget = start, record, budget_seconds
        self._stored = self._deadline = 0.0
        self.store()

    def start_the_clock(self) -> None:
        self._deadline = time.monotonic() + self._budget

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def round_seconds(self, reserve: float = 0) -> float:
        """For the next round of tries, if so much of the budget is to be left over."""
        return min(max(self.seconds_left - reserve, 0), _ROUND_SECONDS)

    def store(self, **found: Any) -> None:
        self.found, self._stored = self.found.model_copy(update=found), time.monotonic()
        self._record(self.found)

    def count(self, **found: Any) -> None:
        """For tallies, which are stored once a second."""
        self.found = self.found.model_copy(update=found)
        if time.monotonic() - self._stored >= _ROUND_SECONDS:
            self.store()


class Conversation:
    """Carries a procedure's requests to the testers, and resumes it once all of them have answered."""

    def __init__(self, steps: Steps[None], send: Callable[[TesterId, Parcel], None], then: Callable[[], None]) -> None:
        self.requests: Mapping[TesterId, Parcel] = {}
        self._answers: dict[TesterId, Parcel] = {}
        self._steps, self._send, self._then = steps, send, then

    @property
    def seconds_granted(self) -> float:
        """How long the open requests may rightly take, with no sign of progress."""
        return max((each.longest_silence for each in self.requests.values()), default=0)

    def awaits(self, tester: TesterId) -> bool:
        return tester in self.requests and tester not in self._answers

    def begin(self) -> None:
        self._advance(partial(next, self._steps))

    def answer(self, tester: TesterId, answer: Parcel) -> None:
        self._answers[tester] = answer
        if len(self._answers) == len(self.requests):
            self._advance(partial(self._steps.send, {each: self._answers[each] for each in self.requests}))

    def give_up(self, why: str) -> None:
        self._advance(partial(self._steps.throw, RanksGone(why)))

    def _advance(self, resume: Callable[[], Mapping[TesterId, Parcel]]) -> None:
        try:
            self.requests, self._answers = resume(), {}
        except StopIteration:
            self.requests = {}
            self._then()
            return
        for tester, request in self.requests.items():
            self._send(tester, request)
