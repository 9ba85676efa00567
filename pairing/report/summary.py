"""The verdict in words, short enough to paste into a ticket."""

from collections.abc import Sequence

from pairing.report.facts import as_table, describe_place, diagnosis_rows
from pairing.report.run_view import view_for
from pairing.store.state import RunState
from pairing.text import printable
from pairing.verdict.rules import judge, rules_of
from pairing.verdict.warnings import causes_of


def headline(state: RunState) -> str:
    """The verdict, the host and the next action."""
    judgement = judge(state)
    return headline_of(state, rules_of(state).hosts(judgement), judgement.word, judgement.action)


def headline_of(state: RunState, host: str, word: str, action: str) -> str:
    line = f"{word.upper()} {host}: {action}"
    if state.injected:
        line += " [injected faults: a drill, not evidence about this hardware]"
    return printable(line)


def warning_lines(state: RunState) -> list[str]:
    return [
        f"Warning ({each.kind}){f' at {each.source}' if each.source else ''}: {each.detail}."
        for each in rules_of(state).warnings()
    ]


def summary(state: RunState, opening: Sequence[str] = (), *, with_output: bool = True) -> str:
    """`opening` takes the place of the headline and the reason."""
    view = view_for(state)
    verdict = [*(opening or [headline(state), view.judgement.reason]), *warning_lines(state)]
    rows = view.evidence_rows()
    for found in (causes := causes_of(state)):
        if found.mismatch != causes[0].mismatch:
            rows.append(("also", describe_place(found.mismatch)))
        rows += diagnosis_rows(found)
    blocks = [
        verdict,
        view.lines_before_the_facts(),
        as_table([*rows, *view.answer_rows(), *view.details()]),
        view.lines_after_the_facts(),
    ]
    if view.rules.output and with_output:
        blocks.append(["The end of its output:", *(f"| {line}" for line in view.rules.output.splitlines())])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)
