"""The launches that follow a divergence, within their budget."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from pairing.attach.launcher import Outcome
from pairing.attach.options import AttachOptions, Pin
from pairing.determinism.subjects import Runs, Subject
from pairing.store.from_streams import StreamMismatch

MAX_RERUNS = 60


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

    def launch(self, attach: AttachOptions, doing: str, *, as_first: bool = False) -> Outcome:
        if self.count == MAX_RERUNS or time.monotonic() > self.deadline:
            raise TimeoutError
        self.count += 1
        self.tell(f"rerun {self.count}: {doing}")
        attach = replace(attach, reuses_digests=False, pins_leniently=self.pins_leniently)
        outcome = self.subject.run(1 if as_first else self.number, attach, self.deadline)
        if outcome.failure and Pin.OPERATOR in attach.pins and not (self.pins_leniently or attach.deterministic):
            self.pins_leniently = True  # The operator that torch refused need not be the one that differs.
            return self.launch(attach, f"{doing}, with operators that have no deterministic form", as_first=as_first)
        if not (attach.trace_to or attach.logs_draws):
            self._plain.append(outcome)
        return outcome

    def so_far(self, attach: AttachOptions) -> list[Outcome]:
        """The launches that had just these pins, and went at least as far."""

        def conditions(options: AttachOptions) -> object:
            return sorted(options.pins), options.starts_as, options.compiled

        return [
            each
            for each in self._plain
            if conditions(each.options) == conditions(attach)
            and (each.options.stop_after is None or each.options.stop_after >= (attach.stop_after or 0))
        ]

    def with_at_least(self, attach: AttachOptions) -> Iterator[list[Outcome]]:
        """Those with these pins and perhaps more that did not fail, in groups that had the same ones."""
        tried = (each.options for each in self._plain if set(attach.pins) <= set(each.options.pins))
        for options in {repr((sorted(each.pins), each.starts_as)): each for each in tried}.values():
            group = self.so_far(replace(attach, pins=options.pins, starts_as=options.starts_as))
            yield [each for each in group if not each.failure]

    def both(self, attach: AttachOptions, doing: str) -> Runs:
        return Runs(self.launch(attach, doing, as_first=True), self.launch(attach, doing), self.number)

    def against(self, first: Outcome, attach: AttachOptions, doing: str) -> Runs:
        return Runs(first, self.launch(attach, doing), self.number)


def up_to(divergence: StreamMismatch, attach: AttachOptions) -> AttachOptions:
    return replace(attach, stop_after=divergence.mismatch.step, stop_from_process=divergence.process)


def is_gone(divergence: StreamMismatch, runs: Runs) -> bool:
    """Both reruns got as far as the divergence, and agree up to and including it."""
    if runs.has_failed:
        return False
    stream, mismatch = (divergence.process, divergence.mismatch.rank), divergence.mismatch
    pair = runs.pair(mismatch.step)
    remaining = pair.first_mismatches() + (pair.output_mismatches() if mismatch.is_saved else [])
    return all(
        each.mismatch.position > mismatch.position for each in remaining if (each.process, each.mismatch.rank) == stream
    )
