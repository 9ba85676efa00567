"""The launches that follow a divergence, within their budget."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from pairing.check.subjects import Runs, Subject
from pairing.script.launch.instruments import LaunchOptions, Pin, Pins, Probing
from pairing.script.launch.runner import Outcome
from pairing.store.from_streams import StreamMismatch, StreamPair

MAX_RERUNS = 60
_Conditions = tuple[frozenset[str], frozenset[tuple[str, str]], str]


def _conditions(pins: Pins) -> _Conditions:
    return frozenset(pins.names), frozenset(pins.starts_as.items()), pins.compiled


@dataclass
class Reruns:
    subject: Subject
    number: int
    """Of the run that differed from the first."""
    deadline: float
    tell: Callable[[str], object]
    count: int = 0
    pins_leniently: bool = False
    _plain: list[Outcome] = field(default_factory=list)
    """Those that logged nothing, so that they ran as the runs under test did."""

    def launch(self, attach: LaunchOptions, doing: str, *, as_first: bool = False) -> Outcome:
        if self.count == MAX_RERUNS or time.monotonic() > self.deadline:
            raise TimeoutError
        self.count += 1
        self.tell(f"rerun {self.count}: {doing}")
        probing, faults = Probing(without=attach.probing.without), replace(attach.faults, attempt=self.count)
        attach = replace(attach, probing=probing, faults=faults).with_pins(is_lenient=self.pins_leniently)
        outcome = self.subject.run(1 if as_first else self.number, attach, self.deadline)
        if outcome.failure and Pin.OPERATOR in attach.pins and not (self.pins_leniently or attach.pins.deterministic):
            self.pins_leniently = True  # The operator that torch refused need not be the one that differs.
            return self.launch(attach, f"{doing}, with operators that have no deterministic form", as_first=as_first)
        if not (attach.tracing.targets or attach.logs_draws):
            self._plain.append(outcome)
        return outcome

    def so_far(self, attach: LaunchOptions) -> list[Outcome]:
        """The launches that had just these pins, and went at least as far."""
        return self._by_pins(attach).get(_conditions(attach.pins), [])

    def with_at_least(self, attach: LaunchOptions) -> Iterator[list[Outcome]]:
        """Those with these pins and perhaps more that did not fail, in groups that had the same ones."""
        for (names, _, compiled), group in self._by_pins(attach).items():
            if names.issuperset(attach.pins.names) and compiled == attach.pins.compiled:
                yield [each for each in group if not each.failure]

    def _by_pins(self, as_far_as: LaunchOptions) -> dict[_Conditions, list[Outcome]]:
        groups = defaultdict(list)
        for each in self._plain:
            if each.options.limit.step is None or each.options.limit.step >= (as_far_as.limit.step or 0):
                groups[_conditions(each.options.pins)].append(each)
        return groups

    def both(self, attach: LaunchOptions, doing: str) -> Runs:
        return Runs(self.launch(attach, doing, as_first=True), self.launch(attach, doing), self.number)

    def against(self, first: Outcome, attach: LaunchOptions, doing: str) -> Runs:
        return Runs(first, self.launch(attach, doing), self.number)


def up_to(divergence: StreamMismatch, attach: LaunchOptions) -> LaunchOptions:
    return attach.up_to(divergence.mismatch.step, divergence.process)


def is_gone(divergence: StreamMismatch, runs: Runs) -> bool:
    """Both reruns got as far as the divergence, and agree up to and including it."""
    return not runs.has_failed and agree_up_to(divergence, runs.pair(divergence.mismatch.step))


def agree_up_to(divergence: StreamMismatch, pair: StreamPair) -> bool:
    positions = {(divergence.process, each.rank): each.position for each in divergence.on_each_rank}
    remaining = pair.first_mismatches() + (pair.output_mismatches() if divergence.mismatch.is_saved else [])
    return all(each.mismatch.position > positions.get((each.process, each.mismatch.rank), ()) for each in remaining)
