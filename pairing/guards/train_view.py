"""What the outputs show of a run with no partner, and of its guards."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, get_args

from pairing.config.job import as_job
from pairing.guards.alarms import Alarm, Outcome, alarm_lines, steps_caught
from pairing.record import Record
from pairing.report.liveness import Present
from pairing.report.panels import Card
from pairing.report.run_view import Measure, Rows, RunView
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.judgement import Verdict

_ALARMS_SHOWN = 8


class _Fields(Record):
    alarms: list[Alarm] = []


class AlarmsView(RunView):
    """A subclass says which guards there are."""

    result_fields = _Fields
    csv_headers = {"alarms": tuple(name for name in Alarm.model_fields if name != "event")}

    def __init__(self, state: RunState, guards: Sequence[str]) -> None:
        super().__init__(state)
        self._guards, self._alarms = guards, state.all(Alarm)
        self.heat = "alarms" if self._guards else None

    def answer_rows(self) -> Rows:
        if self._guards:
            steps = f" in {count(len({each.step for each in self._alarms}), 'step')}" if self._alarms else ""
            yield "guards", f"{', '.join(self._guards)}: {count(len(self._alarms), 'alarm')}{steps}"
        lines = alarm_lines(sorted(self._alarms, key=lambda each: each.has_repeated))
        yield from (("alarm", line) for line in lines[:_ALARMS_SHOWN])
        if len(lines) > _ALARMS_SHOWN:
            yield "also", f"{len(lines) - _ALARMS_SHOWN:,} more, which result.json lists"

    def answer_panels(self, now: Present) -> Iterable[Card]:
        return [Card("Alarms", list(self.answer_rows()))]

    def fields(self) -> dict[str, Any]:
        return {"alarms": [each.model_dump(exclude={"event"}) for each in self._alarms]} if self._guards else {}

    def measures(self) -> Iterable[Measure]:
        counts = Counter[tuple[str, ...]](dict.fromkeys(product(self._guards, get_args(Outcome)), 0))
        counts.update((alarm.guard, alarm.outcome) for alarm in self._alarms)
        if self._guards:
            yield Measure("alarms_total", "Guards' alarms, by what their replay showed.", ("guard", "outcome"), counts)

    def csv_rows(self) -> Iterable[tuple[str, Iterable[object]]]:
        return (("alarms", each.model_dump(exclude={"event"}).values()) for each in self._alarms)


class TrainView(AlarmsView):
    title = "unpaired training"

    def __init__(self, state: RunState) -> None:
        super().__init__(state, as_job(state.job).guard)

    def finding(self, final: Present) -> Present | None:
        if self.judgement.verdict is Verdict.DIVERGED or not (caught := steps_caught(self.state)):
            return None
        share = f"{len(caught):,} of {max(self.state.training.steps, *caught):,}"
        reason = f"The guards caught a wrong computation in {share} steps, first in step {min(caught):,}."
        reason += f" {final.reason}" if self.state.ended and self.judgement.verdict else ""
        return replace(final, status="alarm", reason=reason, action="pair this node with a healthy one")
