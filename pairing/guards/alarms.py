"""The guards' alarms, and the verdict on a run that has no partner."""

from typing import Literal

from pairing.probe.keys import Phase, Role, layer_of
from pairing.record import Event, Fact
from pairing.store.events import Failed, Step
from pairing.store.series import Cell
from pairing.store.state import Part, RunState
from pairing.text import count
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import Rules
from pairing.verdict.warnings import describe_side


class Alarm(Fact):
    """A guard's alarm, and what the replay made of it."""

    event: Literal["alarm"] = "alarm"
    step: int
    guard: str
    outcome: Literal["corruption", "repeated", "skipped", "unresolved"]
    """Only corruption, a replay that differed, accuses anyone. Skipped is repeated, with the batch dropped."""
    fault_step: int | None = None
    rank: int | None = None
    phase: Phase | None = None
    site: str | None = None


class AlarmPlaces(Part):
    """Marks where corruption began, as a pair's mismatches are marked."""

    events = (Alarm,)

    def __init__(self, state: RunState) -> None:
        self._series, self._cells = state.series, set[Cell]()

    def apply(self, event: Event) -> None:
        if isinstance(event, Alarm) and event.rank is not None and event.phase:
            self._cells.add((event.rank, event.phase, layer_of(event.site or ""), 1))
        elif isinstance(event, Step):
            self._series.mark(event.step, self._cells)
            self._cells.clear()


def was_skipped(state: RunState, step: int) -> bool:
    """Whether a guard dropped that batch, so that its loss did no harm."""
    return any((alarm.step, alarm.outcome) == (step, "skipped") for alarm in state.all(Alarm))


def steps_caught(state: RunState) -> set[int]:
    """Those in which a computation went wrong."""
    return {alarm.step for alarm in state.all(Alarm) if alarm.outcome in ("corruption", "unresolved")}


class TrainRules(Rules):
    def judge(self) -> Judgement:
        return self._unresolved_alarm() or self._too_little_was_tested() or self._finished()

    def _who_failed(self, failed: Failed) -> str:
        return describe_side(self._state, failed)

    def _loss_not_finite(self) -> Judgement | None:
        last = len(self._state.training.losses[Role.REFERENCE])
        return None if was_skipped(self._state, last) else super()._loss_not_finite()

    def _unresolved_alarm(self) -> Judgement | None:
        alarm = next((each for each in self._state.all(Alarm) if each.outcome == "unresolved"), None)
        if not alarm or self._state.started.passes_unresolved_alarms:
            return None
        reason = f"{alarm.guard} raised an alarm in step {alarm.step:,}, and no replay put that step right."
        return Judgement(Verdict.DIVERGED, reason, "do not trust these weights; pair this node with a healthy one")

    def _finished(self) -> Judgement:
        done = count(self._state.training.steps, "step")
        if caught := steps_caught(self._state):
            reason = f"Ran {done} under guard; in {len(caught):,} of them a computation went wrong."
            return Judgement(None, reason, "pair this node with a healthy one")
        return Judgement(None, f"Ran {done} unpaired.", "nothing was compared")
