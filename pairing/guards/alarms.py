"""The guards' alarms, and the verdict on a run that has no partner."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import model_validator

from pairing.compare.mismatch import Divergence
from pairing.config.job import as_job
from pairing.probe.keys import Phase, Role, layer_of
from pairing.record import Event, Fact, Record
from pairing.store.events import Failed, Step
from pairing.store.series import Cell
from pairing.store.state import Part, RunState
from pairing.text import count
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import Rules
from pairing.verdict.warnings import describe_side

Outcome = Literal["corruption", "repeated", "skipped", "unresolved"]
_OUTCOMES = dict.fromkeys(
    ("repeated", "skipped"), "it repeated, so it was the data or the optimizer, and nobody is accused"
)
_OUTCOMES |= {"corruption": "the replay differed, so it was corruption", "unresolved": "unresolved"}


class Answer(Record):
    """What the replays made of an alarm."""

    outcome: Outcome
    """Only corruption, a replay that differed, accuses anyone. Skipped is repeated, with the batch dropped."""
    fault_step: int | None = None
    rank: int | None = None
    phase: Phase | None = None
    site: str | None = None
    detail: str = ""
    """What else was seen, or why it is unresolved."""
    operator: str | None = None
    """The one that erred again when it was tested alone."""
    reproducer: str | None = None
    """Its folder, within the run's."""
    batch_rank: int | None = None
    """Of an alarm that repeats: the rank whose batch stands out. That accuses nobody."""
    micro_batch: int | None = None
    not_finite: str | None = None
    """The first layer, or other tensor, that is not finite."""

    @property
    def has_repeated(self) -> bool:
        """Then it was the data or the optimizer."""
        return self.outcome in ("repeated", "skipped")

    @classmethod
    def at(cls, found: Divergence) -> Self:
        place = {"fault_step": found.mismatch.step, "phase": found.mismatch.phase, "site": found.mismatch.site}
        return cls(outcome="corruption", rank=found.rank, **place)

    def describe(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        place = f" at step {self.fault_step}{rank}, {self.phase} {self.site}" if self.site else rank
        whose = "" if self.batch_rank is None else f"rank {self.batch_rank}'s micro-batch {self.micro_batch} stands out"
        first = self.not_finite and f"{self.not_finite} is the first that is not finite"
        return "; ".join(filter(None, (_OUTCOMES[self.outcome] + place, whose, first, self.detail)))


class _Raised(Record):
    step: int
    guard: str


class Alarm(Answer, _Raised, Fact):
    """A guard's alarm, with its answer."""

    event: Literal["alarm"] = "alarm"
    batch_skipped: bool = False
    """No update was made in this step."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"batch_skipped": fields.get("outcome") == "skipped"} | fields

    def describe(self) -> str:
        return super().describe() + ("; the batch was skipped" if self.batch_skipped else "")


def alarm_lines(alarms: Iterable[Alarm]) -> list[str]:
    """Guards that got the same answer in one step share a line."""
    guards: dict[tuple[int, str], list[str]] = defaultdict(list)
    for alarm in alarms:
        guards[alarm.step, alarm.describe()].append(alarm.guard)
    return [f"step {step:,}, {', '.join(names)}: {answer}" for (step, answer), names in guards.items()]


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
    return any(alarm.step == step and alarm.batch_skipped for alarm in state.all(Alarm))


def steps_caught(state: RunState) -> set[int]:
    """Those in which a computation went wrong."""
    return {alarm.step for alarm in state.all(Alarm) if not alarm.has_repeated}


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
        if as_job(self._state.job).guard:
            reason = f"Ran {done} under guard, and no computation was seen to go wrong."
            return Judgement(None, reason, "the guards see only some errors, so this is no proof of health")
        return Judgement(None, f"Ran {done} unpaired.", "nothing was compared")
