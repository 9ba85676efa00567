"""What the comparison found, and what the tests that followed showed."""

from collections import deque

from pairing.compare.mismatch import Divergence, Mismatch, first_divergence
from pairing.compare.tallies import Total, Totals, Unmatched
from pairing.config.job import Mode
from pairing.probe.keys import Phase, Role
from pairing.store.bit_errors import BitErrors
from pairing.store.events import Detected, Diagnosed, Event, Provenance, Replayed, StateChecked, Step, Voted


class Findings:
    def __init__(self, mode: Mode | None) -> None:
        """Only a pair has a mode."""
        self.isolates_errors = mode is Mode.LOCKSTEP
        """Whether every mismatch is an error of its own, and none the spread of an earlier one."""
        self.drifted_apart = False
        self.compared, self.mismatched = Totals(), Totals()
        self.unmatched: dict[Role, tuple[int, Unmatched]] = {}
        """For each side: the step of its first, and their sum."""
        self.steps_compared = 0
        """Fewer than the run's steps where a script resumed, and ran only the later ones."""
        self.steps_mismatched = 0
        """Those in which an error began. Once the sides have drifted apart, none can be told."""
        self.recent: deque[Mismatch] = deque(maxlen=50)
        self.bit_errors = BitErrors()
        self.replays: list[Replayed] = []
        self.replayed_divergences: dict[int, Divergence] = {}
        self.state_checks: list[StateChecked] = []
        self.provenance: dict[tuple[Role, int], Provenance] = {}
        self.vote: Voted | None = None
        self.diagnoses: list[Diagnosed] = []
        self._mode, self._last_step = mode, -1
        self._first: Divergence | None = None
        self._open: list[Mismatch] = []  # Those of steps whose totals are still to come.
        self._unmeasured: dict[tuple[object, int], Mismatch] = {}

    @property
    def first(self) -> Divergence | None:
        """It is final once all ranks have reported its step."""
        return self._first or first_divergence(self._open)

    def first_in(self, step: int) -> Divergence | None:
        """Of a step that is still under way."""
        return first_divergence(mismatch for mismatch in self._open if mismatch.step == step)

    def mismatched_overall(self) -> Total:
        """Includes the stored mismatches of a step that was cut off before its totals."""
        total = self.mismatched.overall()
        for mismatch in self.recent:
            if mismatch.step > self._last_step:
                total.add(1, mismatch.difference.elements if mismatch.difference else 0)
        if self.first and not total.tensors:  # A recomputation that differs, within runs that agree.
            total.add(1, 0)
        if self.diagnoses and (difference := self.diagnoses[0].difference):
            total.elements += difference.elements
        return total

    def apply(self, event: Event) -> None:
        match event:
            case Detected():
                self._add_mismatch(found := event.mismatch)
                self._unmeasured[found.order, found.rank] = found
            case Mismatch():
                self._add_mismatch(event)
            case Step():
                self._add_step(event)
            case Replayed():
                self.replays.append(event)
                if divergence := self.first_in(event.step) or self.first:
                    self.replayed_divergences[event.step] = divergence
            case StateChecked():
                self.state_checks.append(event)
            case Provenance():
                self.provenance[event.role, event.rank] = event
            case Voted():
                self.vote = event
            case Diagnosed():
                self.diagnoses.append(event)

    def _add_mismatch(self, mismatch: Mismatch) -> None:
        detected = self._unmeasured.pop((mismatch.order, mismatch.rank), None)
        for mismatches in (self._open, self.recent):
            if detected and detected in mismatches:
                mismatches.remove(detected)
            mismatches.append(mismatch)

    def _add_step(self, step: Step) -> None:
        self._last_step = step.step
        self.steps_compared += bool(step.complete and step.step and step.compared)
        self.steps_mismatched += bool(step.mismatched) and not self.drifted_apart
        self.compared.add(step.compared)
        self.mismatched.add(step.mismatched)
        for each in step.unmatched:
            since, so_far = self.unmatched.get(each.role, (step.step, each._replace(tensors=0)))
            self.unmatched[each.role] = since, so_far._replace(tensors=so_far.tensors + each.tensors)
        if first := first_divergence(due := [mismatch for mismatch in self._open if mismatch.step <= step.step]):
            self._open = [mismatch for mismatch in self._open if mismatch.step > step.step]
            self._first = self._first or first
            for mismatch in due if self.isolates_errors else first.mismatches:
                if mismatch.difference:
                    self.bit_errors.add(mismatch.difference)
        if self._mode is Mode.DRIFT and not self.drifted_apart:
            self.drifted_apart = any(tally.phase in (Phase.INIT, Phase.UPDATE) for tally in step.mismatched)
