"""Tests one saved call where there is no pair: against a witness if one is to be had, and otherwise alone.

Like all of attribution, it is a generator that does no I/O.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

from pairing.attribution.arbitration import Effort, arbitrate
from pairing.attribution.attributions import Attribution, IsolatedOperator, Stage
from pairing.attribution.conclusions import Conclusion, Varies, conclude, odd_core_and_witness, varying_devices
from pairing.attribution.operator_tests import has_erred_again, own_counts
from pairing.attribution.progress import CLEAN_TRIES, Nondeterministic, Obstacle, Progress, Steps, TesterId, ask_one
from pairing.attribution.reproducer import write_lone_reproducer, write_reproducer
from pairing.attribution.requests import Bounds, CheckAlone, OperatorCase, Repeat, Repeated
from pairing.operators.vetted import is_vetted
from pairing.probe.keys import Role

_MOST_WITNESSES = 3
_RUNS_OF_A_SCREEN = 200
"""For a fault that would come at every call."""
_RUNS_FOR_A_VERDICT, _RUNS_FOR_A_RATE = 100, 1000
_FEWEST_RACES = 5


class TesterPlace(Protocol):
    @property
    def rank(self) -> int: ...

    def _replace(self, *, place: int) -> Self:
        """The same rank's tester on one core."""


_Address = TypeVar("_Address", bound=TesterPlace)


class Investigation(Generic[_Address]):
    """A subclass says where the call comes from."""

    def __init__(
        self,
        suspect: _Address,
        witnesses: Sequence[_Address],
        progress: Progress[Attribution],
        *,
        is_intermittent: bool = True,
        needs_a_rate: bool = False,
        likely_core: int | None = None,
    ) -> None:
        self.progress, self.is_intermittent = progress, is_intermittent
        self.addresses: dict[TesterId, _Address] = {}
        self.testers: Mapping[Role, TesterId] = {}
        """Those of the latest attempt."""
        self.bounds: Bounds | None = None
        self.obstacle = ""
        """What kept it from any conclusion."""
        self._suspect, self._witnesses, self._likely_core = suspect, witnesses[:_MOST_WITNESSES], likely_core
        self._fewest_runs = _RUNS_FOR_A_RATE if needs_a_rate else _RUNS_FOR_A_VERDICT

    def fetch(self, suspect: TesterId) -> Steps[tuple[OperatorCase, IsolatedOperator]]:
        raise NotImplementedError

    def steps(self, held: Sequence[str], on_conclusion: Callable[[Conclusion], Path]) -> Steps[None]:
        """`on_conclusion` gives the reproducer's folder. It comes first, so that a job is stopped sooner."""
        try:
            conclusion = yield from self._test(held)
        except Nondeterministic as obstacle:
            conclusion = Conclusion("software", obstacle.why)
        except Obstacle as obstacle:
            self.obstacle = obstacle.why
            return
        folder = on_conclusion(conclusion)
        try:
            if conclusion.is_miscomputed:
                yield from self._reproduce(conclusion.culprit or Role.SUSPECT, folder)
        except Obstacle as obstacle:
            self.progress.store(obstacle=obstacle.why)
        self.progress.store(stage=Stage.DONE)

    def _test(self, held: Sequence[str]) -> Steps[Conclusion]:
        progress = self.progress
        case, operator = yield from self.fetch(self._tester(Role.SUSPECT, self._suspect))
        progress.store(stage=Stage.ARBITRATING, operator=operator)
        for witness in self._witnesses:
            try:
                yield from self._arbitrate(case, held, self._suspect, witness)
                break
            except Nondeterministic:
                raise
            except Obstacle:  # It may have no room for a tester, or be gone.
                continue
        else:
            yield from self._arbitrate(case, held, self._suspect)
            is_enough = is_vetted(operator.name, operator.dtype) and varying_devices(progress.found, Role.SUSPECT)
            if not is_enough and (cores := odd_core_and_witness(progress.found, self._likely_core)):
                yield from self._arbitrate(case, held, *(self._suspect._replace(place=core) for core in cores))

        if is_vetted(operator.name, operator.dtype) and conclude(progress.found, None).evidence.keys() <= {
            "repetition"
        }:
            usual = CheckAlone(digest=own_counts(progress.found, Role.SUSPECT).usual)
            with suppress(Obstacle):
                self.bounds = yield from ask_one(self.testers[Role.SUSPECT], usual, Bounds)
        conclusion = conclude(progress.found, self.bounds)
        if conclusion.outcome == "not-reproduced" and self.is_intermittent and (yield from self._races()):
            seen = f"on equal inputs, {operator.name} varies unless torch's deterministic algorithms are on"
            return Conclusion("software", seen, varies=Varies.UNLESS_DETERMINISTIC)
        return conclusion

    def _tester(self, role: Role, address: _Address) -> TesterId:
        self.addresses[tester := TesterId(role, address.rank)] = address
        return tester

    def _arbitrate(self, case: OperatorCase, held: Sequence[str], *addresses: _Address) -> Steps[None]:
        self.testers = {role: self._tester(role, each) for role, each in zip(reversed(Role), addresses, strict=False)}
        self.progress.count(tries=(), float64={}, shuffles={}, differences={})
        self.progress.start_the_clock()
        effort = Effort(CLEAN_TRIES if self.is_intermittent else _RUNS_OF_A_SCREEN, self._fewest_runs)
        yield from arbitrate(self.progress, case, list(self.testers.values()), held, effort)

    def _races(self) -> Steps[bool]:
        as_in_the_job = Repeat(runs=_RUNS_OF_A_SCREEN, seconds=2, is_deterministic=False)
        answer = yield from ask_one(self.testers[Role.SUSPECT], as_in_the_job, Repeated)
        tallies = ([count for _, count in each.counts] for each in answer.results)
        return any(sum(each) - max(each) >= _FEWEST_RACES for each in tallies)

    def _reproduce(self, role: Role, folder: Path) -> Steps[None]:
        found = self.progress.found
        self.progress.store(stage=Stage.REPRODUCING)
        if has_erred_again(found, role) and not any(each.beyond[role.peer] for each in found.float64.values()):
            yield from write_reproducer(self.progress, self.testers[role], self.testers[role.peer], folder)
        else:
            yield from write_lone_reproducer(self.progress, self.testers[role], folder)
