"""The verdict so far, in the form that `pairing status` reads from a folder and from a coordinator alike."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pairing.record import Event, Record
from pairing.report.liveness import Liveness, read_liveness
from pairing.report.present import present_of
from pairing.report.result import result_of
from pairing.report.run_view import view_for
from pairing.report.summary import headline_of, summary
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.rules import judge

ROW_HEADER = ("node", "verdict", "state", "steps", "mismatches", "first divergence")


EventFilter = Callable[[Iterable[Event]], Iterator[Event]]


def read_run(path: Path, *filters: EventFilter) -> tuple[RunState, Liveness]:
    """If its coordinator was killed, the evidence that was stored until then decides, in a sweep's pairings too."""
    folder = RunFolder(path)
    liveness, events = read_liveness(folder), folder.events()
    for each in filters:
        events = each(events)
    state = RunState.of(events)
    if not liveness.is_alive:
        state.stop()
        view_for(state).finish_reading(lambda name: (read_run(path / name, *filters)[0], RunFolder(path / name)))
    return state, liveness


class Status(Record):
    exit_code: int
    text: str
    row: tuple[str, ...]
    result: dict[str, Any]

    @classmethod
    def of(cls, state: RunState, liveness: Liveness, *, with_output: bool = True) -> "Status":
        judgement, now = judge(state), present_of(state, liveness)
        counts = f"{state.training.steps:,}", f"{state.findings.mismatched_overall().tensors:,}"
        row = (
            now.host,
            (now.status if now.status == "alarm" else judgement.word) + (" (injected)" if state.injected else ""),
            now.life,
            *(counts if view_for(state).has_steps else ("–", "–")),
            str(state.findings.first) if state.findings.first else "–",
        )
        text = summary(state, with_output=with_output)
        result = {name: value for name, value in result_of(state).items() if with_output or name != "output"}
        if now.life != "ended":  # The verdict so far still comes first, for whatever reads that word.
            word = now.status if now.status == "unwatched" else judgement.word
            action = f"{now.status}; {now.action}".removeprefix(f"{word}; ").removesuffix("; ")
            opening = [headline_of(state, now.host, word, action), now.reason]
            text = summary(state, opening, with_output=with_output)
            text += f"\n\n{now.life.capitalize()}: {now.warning or 'the run has not ended.'}"
            result["reason"] = now.reason
        return cls(exit_code=judgement.exit_code, text=text, row=row, result=result)
