"""The verdict so far, in the form that `pairing status` reads from a folder and from a coordinator alike."""

from pathlib import Path
from typing import Any

from pairing.compare.mismatch import Record
from pairing.report.liveness import Liveness, read_liveness
from pairing.report.present import present_of
from pairing.report.result import result_of
from pairing.report.summary import headline_of, summary
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.rules import judge

ROW_HEADER = ("node", "verdict", "state", "steps", "mismatches", "first divergence")


def read_run(path: Path) -> tuple[RunState, Liveness]:
    folder = RunFolder(path)
    liveness, state = read_liveness(folder), RunState.of(folder.events())
    if not liveness.is_alive:
        state.findings.cut_off_attribution()
    return state, liveness


class Status(Record):
    exit_code: int
    text: str
    row: tuple[str, ...]
    result: dict[str, Any]

    @classmethod
    def of(cls, state: RunState, liveness: Liveness) -> "Status":
        judgement, now = judge(state), present_of(state, liveness)
        counts = f"{state.training.steps:,}", f"{state.findings.mismatched_overall().tensors:,}"
        row = (
            now.host,
            f"{judgement.verdict or 'finished'}{' (injected)' * bool(state.injected)}",
            now.life,
            *(("–", "–") if state.sweep else counts),
            str(state.findings.first) if state.findings.first else "–",
        )
        text, result = summary(state), result_of(state)
        if now.life != "ended":  # The verdict so far still comes first, for whatever reads that word.
            action = f"{now.status}; {now.action}".removeprefix(f"{judgement.verdict}; ").removesuffix("; ")
            text = summary(state, [headline_of(state, now.host, judgement.verdict, action), now.reason])
            text += f"\n\n{now.life.capitalize()}: {now.warning or 'the run has not ended.'}"
            result["reason"] = now.reason
        return cls(exit_code=judgement.exit_code, text=text, row=row, result=result)
