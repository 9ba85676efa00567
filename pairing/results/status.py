"""The verdict so far, in the form that `pairing status` reads from a folder and from a coordinator alike."""

from typing import Any

from pairing.results.events import Record
from pairing.results.result import result_of
from pairing.results.state import RunState
from pairing.results.summary import summary
from pairing.results.verdict import describe, host_of, judge
from pairing.results.view import Pulse, status_of

ROW_HEADER = ("node", "verdict", "state", "steps", "mismatches", "first divergence")


class Status(Record):
    exit_code: int
    text: str
    row: tuple[str, ...]
    result: dict[str, Any]

    @classmethod
    def of(cls, state: RunState, pulse: Pulse) -> "Status":
        judgement = judge(state)
        life = "ended" if state.ended else "stalled" if pulse.stalled else "running" if pulse.is_alive else "killed"
        row = (
            host_of(state, judgement),
            f"{judgement.verdict or 'finished'}{' (injected)' * bool(state.injected)}",
            life,
            f"{state.steps:,}",
            f"{state.mismatched_overall().tensors:,}",
            describe(state.first) if state.first else "–",
        )
        footer = "" if state.ended else f"\n\n{life.capitalize()}: {status_of(state, pulse)[1]}"
        return cls(exit_code=judgement.exit_code, text=summary(state) + footer, row=row, result=result_of(state))
