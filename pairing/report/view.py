"""What the page shows of a run, as JSON: its present state, then the answer, and only then the figures."""

import shlex
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pairing.config.secrets import without_arguments
from pairing.probe.keys import Role
from pairing.report.liveness import Liveness
from pairing.report.panels import Card, Table, Tile
from pairing.report.plots import plots_of
from pairing.report.present import Present, present_of
from pairing.report.summary import (
    alarm_rows,
    blame_rows,
    describe_device,
    describe_place,
    details,
    diagnosis_rows,
    number,
    warning_lines,
)
from pairing.report.sweep import planned_rounds, progress_of_sweep
from pairing.report.sweep_view import bad_nodes, rounds_by_node
from pairing.store.events import RoundsDone, RunKind, Step
from pairing.store.state import RunState
from pairing.verdict.evidence import Culprit
from pairing.verdict.explanation import count
from pairing.verdict.rules import judge
from pairing.verdict.warnings import causes_of

_RECENT_SHOWN = 20
_KINDS = {RunKind.TRAIN: "unpaired training", RunKind.RECORD: "recording", RunKind.VERIFY: "verification"}


def view_of(state: RunState, liveness: Liveness, folder: Path) -> dict[str, Any]:
    now, culprit = present_of(state, liveness), judge(state).culprit
    return {
        "time": time.time(),
        "status": now.status,
        "host": now.host,
        # The banner's title has said "no fault seen".
        "action": now.action.removeprefix("no fault seen").lstrip(",; "),
        "reason": now.reason.removeprefix("No fault seen: "),
        "is_over": now.is_over,
        "run": {"name": _name_of(state), "folder": str(folder), "started": state.started.time},
        "warning": now.warning,
        "warnings": warning_lines(state),
        "injected": bool(state.injected),
        "answer": [asdict(each) for each in _answer(state, now, culprit) if each.rows],
        "output": state.output,
        "tiles": list(map(asdict, _tiles(state, liveness, now, culprit))),
        "tables": [asdict(each) for each in (_recent(state), Table("facts", "Details", details(state))) if each.rows],
        "plots": None if state.sweep else plots_of(state, culprit),
        "rounds": rounds_by_node(state, liveness) if state.sweep else None,
    }


def _name_of(state: RunState) -> str:
    kind, line = (
        f"{state.job.mode} pair" if state.is_pair else _KINDS.get(state.kind, state.kind),
        state.started.command_line,
    )
    ranks = [joined for side in state.handshake.ranks.values() for joined in side.values()]
    if "--" in line:
        subject = shlex.join(without_arguments(line[line.index("--") + 1 :]))
    elif state.is_script or state.kind is RunKind.CHECK:
        subject = next((each.environment["command"] for each in ranks if "command" in each.environment), "a script")
    else:
        subject = f"the model {state.job.model}"
    return f"{kind.capitalize()} of {subject}"


def _answer(state: RunState, now: Present, culprit: Culprit | None) -> Iterator[Card | Table]:
    if state.sweep:
        yield bad_nodes(state, now.is_over)
    title = f"The evidence against {culprit.host or f'the {culprit.role}'}" if culprit else "What attribution found"
    if culprit or now.status != "investigating":
        yield Card(title, list(blame_rows(state, culprit)))
    diagnoses = causes_of(state)
    for place, found in enumerate(diagnoses, start=1):
        title = f"Cause {place} of {len(diagnoses)}" if diagnoses[1:] else "Cause"
        rows = [*diagnosis_rows(found), ("first seen", describe_place(found.mismatch))]
        yield Card(
            f"{title}: {found.cause.kind}",
            sorted(rows, key=lambda row: row[0] in ("difference", "placed", "first seen")),
        )
    if state.training.alarms:
        yield Card("Alarms", list(alarm_rows(state)))


def _tiles(state: RunState, liveness: Liveness, now: Present, culprit: Culprit | None) -> Iterator[Tile]:
    if state.sweep:
        done, planned, doing = progress_of_sweep(state)
        goal = f"{count(planned_rounds(state) or 0, 'round')} each" if planned else f"a run of {state.job.duration}"
        share = _share(state, done / planned if planned else 0, state.sweep.latest)
        yield Tile(
            "Progress", count(len(state.sweep.nodes), "node") + f", {goal}", [doing.removeprefix("nodes: ")], share
        )
        return
    for role in state.kind.roles if state.kind is not RunKind.CHECK else ():
        yield _side(state, role, liveness, now, is_culprit=bool(culprit and culprit.role is role))
    planned, training, compared = state.planned_steps, state.training, state.findings.compared.overall()
    goal = f" of {planned:,}" if planned else f" of a run of {state.job.duration}" if state.job.duration else ""
    share = _share(state, training.steps / planned if planned else 0, training.last_step)
    yield Tile("Progress", f"step {training.steps:,}{goal}", [], share)
    if compared.tensors or state.findings.first:
        yield Tile("Compared", count(compared.tensors, "tensor"), [count(compared.elements, "element")])
        first = [f"first at {state.findings.first}"] * bool(state.findings.first)
        yield Tile("Mismatched", count(state.findings.mismatched_overall().tensors, "tensor"), first)


def _share(state: RunState, of_work: float, latest: Step | RoundsDone | None) -> float | None:
    if state.ended and not state.ended.cut_short:
        return 1
    seconds = state.job.duration_seconds
    return min(max(of_work, (latest.time - state.started.time) / seconds if latest and seconds else 0), 1) or None


def _side(state: RunState, role: Role, liveness: Liveness, now: Present, *, is_culprit: bool) -> Tile:
    devices = state.handshake.devices(role)[0]
    models = Counter(each.name or each.kind for each in devices)
    lines = list(map(describe_device, devices)) if len(devices) < 2 else [f"{n} × {name}" for name, n in models.items()]
    doing = {"ended": "ended", "killed": "unknown"}.get(now.life) or liveness.nodes.get(role, now.life)
    host = state.hosts(role) if state.handshake.ranks[role] else "not joined"
    title = (state.kind.name_of(role) if state.compares else "node") + " · culprit" * is_culprit
    return Tile(title, host, [*lines, doing], style=f"{role}{' culprit' * is_culprit}")


def _recent(state: RunState) -> Table:
    rows = []
    for each in list(reversed(state.findings.recent))[:_RECENT_SHOWN]:
        sizes = (f"{each.difference.elements:,}", number(each.difference.severity)) if each.difference else ("–", "–")
        rows.append((str(each.step), str(each.rank), each.phase, each.site, *sizes))
    caption = "Severity is the mean relative error of a tensor's wrong elements. A dash means that it was not measured."
    caption += " From the step at which the weights parted, these follow from the first." * state.findings.drifted_apart
    header = "Step", "Rank", "Phase", "Site", "Wrong elements", "Severity"
    return Table("recent", "Recent mismatches", rows if state.is_pair else [], header, caption)
