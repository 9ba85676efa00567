"""The verdict so far, in the form that `pairing status` reads from a folder and from a coordinator alike."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pairing.compare.mismatch import Record
from pairing.report.result import result_of
from pairing.report.summary import summary
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import host_of, judge

ROW_HEADER = ("node", "verdict", "state", "steps", "mismatches", "first divergence")


@dataclass(frozen=True)
class Liveness:
    """What the events cannot say: whether the run is still alive."""

    is_alive: bool
    stalled: str = ""
    """Why it seems stuck, if it does."""
    nodes: dict[str, str] = field(default_factory=dict)


def read_run(path: Path) -> tuple[RunState, Liveness]:
    folder = RunFolder(path)
    liveness, state = Liveness(folder.is_in_use()), RunState.of(folder.events())
    if not liveness.is_alive:
        state.findings.cut_off_attribution()
    return state, liveness


def status_of(state: RunState, liveness: Liveness) -> tuple[str, str]:
    """One word for the run, and its reason. Silence never reads as health."""
    judgement, steps = judge(state), state.training.steps
    if state.ended or judgement.verdict is not Verdict.INCONCLUSIVE:
        return judgement.verdict or "finished", judgement.reason
    if not liveness.is_alive:
        return "killed", f"The coordinator is gone after {steps:,} steps. This clears nothing."
    if liveness.stalled:
        return "stalled", f"{liveness.stalled} Nothing new is being compared."
    if not steps:
        return "waiting", "No step has been compared yet, so nothing is known about this node."
    if not state.compares:
        return "training", f"Unpaired, at step {steps:,}. Nothing is being compared."
    return "running", f"No mismatch in {steps:,} steps so far. The run is not over, so this is not yet a match."


class Status(Record):
    exit_code: int
    text: str
    row: tuple[str, ...]
    result: dict[str, Any]

    @classmethod
    def of(cls, state: RunState, liveness: Liveness) -> "Status":
        judgement = judge(state)
        life = (
            "ended" if state.ended else "stalled" if liveness.stalled else "running" if liveness.is_alive else "killed"
        )
        life = "attributing" if life == "running" and state.findings.attributing else life
        row = (
            host_of(state, judgement),
            f"{judgement.verdict or 'finished'}{' (injected)' * bool(state.injected)}",
            life,
            f"{state.training.steps:,}",
            f"{state.findings.mismatched_overall().tensors:,}",
            str(state.findings.first) if state.findings.first else "–",
        )
        footer = "" if state.ended else f"\n\n{life.capitalize()}: {status_of(state, liveness)[1]}"
        return cls(exit_code=judgement.exit_code, text=summary(state) + footer, row=row, result=result_of(state))
