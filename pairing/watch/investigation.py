"""Hands one hit's saved call to attribution. Like that, it is a generator that does no I/O."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pairing.attribution.arbitration import Effort, arbitrate
from pairing.attribution.attributions import Attribution, IsolatedOperator, Stage
from pairing.attribution.operator_tests import has_erred_again, own_counts
from pairing.attribution.progress import Nondeterministic, Obstacle, Progress, Steps, TesterId, ask_one
from pairing.attribution.reproducer import write_lone_reproducer, write_reproducer
from pairing.attribution.requests import Bounds, CheckAlone, OperatorCase, Repeat, Repeated
from pairing.operators.vetted import is_vetted
from pairing.probe.keys import Role
from pairing.sampling.routes import Route
from pairing.watch.conclusions import Conclusion, conclude, odd_core_and_witness, varying_devices
from pairing.watch.messages import FetchCase
from pairing.watch.watch_events import Hit
from pairing.watch.watched_nodes import TesterAddress

_MOST_WITNESSES = 3
_RUNS_OF_A_SCREEN = 200
"""For a hit by another route, which stands for a fault that comes at every call."""
_RUNS_FOR_A_VERDICT, _RUNS_FOR_A_RATE = 100, 1000
_FEWEST_RACES = 5


class Investigation:
    def __init__(
        self,
        hit: Hit,
        suspect: TesterAddress,
        witnesses: Sequence[TesterAddress],
        progress: Progress[Attribution],
        *,
        needs_a_rate: bool,
    ) -> None:
        self.hit, self.progress = hit, progress
        self.addresses: dict[TesterId, TesterAddress] = {}
        self.testers: Mapping[Role, TesterId] = {}
        """Those of the latest attempt."""
        self.bounds: Bounds | None = None
        self.obstacle = ""
        """What kept it from any conclusion."""
        self._suspect, self._witnesses = suspect, witnesses[:_MOST_WITNESSES]
        fewest = _RUNS_FOR_A_RATE if needs_a_rate else _RUNS_FOR_A_VERDICT
        self._effort = Effort(fewest_runs=fewest) if hit.route is Route.REPEAT else Effort(_RUNS_OF_A_SCREEN, fewest)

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
            if conclusion.outcome in ("faulty", "diverged"):
                yield from self._reproduce(conclusion.culprit or Role.SUSPECT, folder)
        except Obstacle as obstacle:
            self.progress.store(obstacle=obstacle.why)
        self.progress.store(stage=Stage.DONE)

    def _test(self, held: Sequence[str]) -> Steps[Conclusion]:
        hit, progress = self.hit, self.progress
        case = yield from ask_one(
            self._tester(Role.SUSPECT, self._suspect), FetchCase(number=hit.case or 0), OperatorCase
        )
        operator = IsolatedOperator.of(case.call.name, hit.source, hit.rank, case.call.inputs)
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
            if not is_enough and (cores := odd_core_and_witness(progress.found, hit.place)):
                yield from self._arbitrate(case, held, *(self._suspect._replace(place=core) for core in cores))

        if is_vetted(operator.name, operator.dtype) and conclude(progress.found, None).evidence.keys() <= {
            "repetition"
        }:
            usual = CheckAlone(digest=own_counts(progress.found, Role.SUSPECT).usual)
            with suppress(Obstacle):
                self.bounds = yield from ask_one(self.testers[Role.SUSPECT], usual, Bounds)
        conclusion = conclude(progress.found, self.bounds)
        if conclusion.outcome == "not-reproduced" and hit.route is Route.REPEAT and (yield from self._races()):
            return Conclusion("software", f"{operator.name} varies unless torch's deterministic algorithms are on")
        return conclusion

    def _tester(self, role: Role, address: TesterAddress) -> TesterId:
        self.addresses[tester := TesterId(role, address.rank)] = address
        return tester

    def _arbitrate(self, case: OperatorCase, held: Sequence[str], *addresses: TesterAddress) -> Steps[None]:
        self.testers = {role: self._tester(role, each) for role, each in zip(reversed(Role), addresses, strict=False)}
        self.progress.count(tries=(), float64={}, shuffles={}, differences={})
        self.progress.start_the_clock()
        yield from arbitrate(self.progress, case, list(self.testers.values()), held, self._effort)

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
