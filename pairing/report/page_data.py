"""What the page shows of a run, as JSON: its present state, then the answer, and only then the figures."""

import math
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pairing.config.secrets import PLACEHOLDER, without_arguments
from pairing.errors import UsageError
from pairing.probe.keys import Phase
from pairing.report.facts import culprits_bit_errors, describe_place, diagnosis_rows
from pairing.report.liveness import Liveness, Present
from pairing.report.page import packed
from pairing.report.panels import Card, Table
from pairing.report.present import present_of
from pairing.report.run_view import RunView, view_for
from pairing.report.status import EventFilter, read_run
from pairing.report.summary import warning_lines
from pairing.store.folder import REPORT_FILE
from pairing.store.series import MAX_LAYERS
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit, Verdict
from pairing.verdict.warnings import causes_of

_MOST_RUNS_READ = 4
"""For one view, of a sweep's unfinished pairings. The coordinator does nothing else meanwhile."""


def view_of(state: RunState, liveness: Liveness, folder: Path) -> dict[str, Any]:
    now, view = present_of(state, liveness), view_for(state)
    return {
        "time": time.time(),
        **_banner(now),
        "if_killed": _banner(_if_killed(view, folder)) if now.status in ("investigating", "diagnosing") else None,
        "is_over": now.is_over,
        "run": {"name": _name_of(view), "folder": str(folder), "started": state.started.time},
        "report": None if now.life == "killed" else str(folder / REPORT_FILE),
        "warning": now.warning,
        "warnings": warning_lines(state),
        "injected": bool(state.injected),
        "answer": [asdict(each) for each in _answer(view, now) if each.rows],
        "output": view.rules.output,
        "tiles": list(map(asdict, view.tiles(liveness, now))),
        "tables": [asdict(each) for each in (*view.tables(), Table("facts", "Details", view.details())) if each.rows],
        "plots": plots_of(state, view.judgement.culprit, view.heat) if view.has_steps else None,
        "rounds": None,
    } | view.figures(liveness)


def inner_views(folder: Path, names: Iterable[str], *filters: EventFilter) -> dict[str, dict[str, Any]]:
    return {name: view_of(*run, folder / name) for name, run in _inner_runs(folder, names, *filters).items()}


def _inner_runs(folder: Path, names: Iterable[str], *filters: EventFilter) -> dict[str, tuple[RunState, Liveness]]:
    runs = {}
    for name in names:
        with suppress(UsageError):  # Its folder could not be written.
            runs[name] = read_run(folder / name, *filters)
    return runs


def _banner(now: Present) -> dict[str, str]:
    # Its title has said these.
    action = re.sub(r"^(no fault seen|a check failed)[,; ]*(and )?", "", now.action)
    reason = re.sub(r"^No fault seen: (.)", lambda found: found[1].upper(), now.reason)
    return {"status": now.status, "host": now.host, "action": action, "reason": reason}


def _if_killed(view: RunView, folder: Path) -> Present:
    """No further test would follow, so the evidence so far would decide, in a sweep's pairings too."""
    inner = _inner_runs(folder, view.unfinished_runs()[:_MOST_RUNS_READ])
    states = view.state, *(state for state, _ in inner.values())
    own, *others = (present_of(state.as_if_killed(), Liveness(is_alive=False)) for state in states)
    return next((each for each in others if each.status == Verdict.FAULTY), own)


def _name_of(view: RunView) -> str:
    line = view.state.started.command_line
    subject = shlex.join(without_arguments(line[line.index("--") + 1 :])) if "--" in line else view.subject
    return f"{view.title.capitalize()} of {re.sub(rf'{PLACEHOLDER}[-0-9]*', '…', subject)}"


def _answer(view: RunView, now: Present) -> Iterator[Card | Table]:
    yield from view.answer_panels(now)
    culprit, diagnoses = view.judgement.culprit, causes_of(view.state)
    title = f"The evidence against {_name_of_culprit(view.state, culprit)}" if culprit else "What attribution found"
    if culprit or now.status != "investigating":
        yield Card(title, view.evidence_rows())
    for place, found in enumerate(diagnoses, start=1):
        title = f"Cause {place} of {len(diagnoses)}" if diagnoses[1:] else "Cause"
        rows = [*diagnosis_rows(found), ("first seen", describe_place(found.mismatch))]
        rows.sort(key=lambda row: row[0] in ("difference", "placed", "first seen"))
        yield Card(f"{title}: {found.cause.kind}", rows)


def _name_of_culprit(state: RunState, culprit: Culprit) -> str:
    if culprit.name and state.compares and state.hosts(culprit.role.peer) == culprit.name:
        return f"the {state.kind.name_of(culprit.role)} on {culprit.name}"
    return culprit.name or f"the {culprit.role}"


def plots_of(state: RunState, culprit: Culprit | None, heat: str | None) -> dict[str, Any]:
    series, (errors, whose) = state.series, culprits_bit_errors(state, culprit)
    flips: Counter[tuple[int, str, str]] = Counter()
    for (_, bit, part, direction), count in errors.flips.items():
        flips[bit, part, direction] += count
    return {
        "width": series.width,
        "buckets": series.num_buckets,
        "last_step": state.training.last_step.step if state.training.last_step else 0,
        "sides": {role: state.kind.name_of(role) if state.compares else "loss" for role in state.kind.roles},
        "lines": {name: list(map(_plain, line[: series.num_buckets])) for name, line in series.lines.items()},
        "counts": heat or "firsts",
        "isolates_errors": state.findings.isolates_errors,
        "apart_since": state.findings.apart_since,
        "ranks": state.num_ranks,
        "phases": list(Phase),
        "heat": _heat(state) if heat else None,
        "flips": [[*key, count] for key, count in sorted(flips.items())],
        "flips_are": whose,
    }


def _plain(value: float | None) -> float | str | None:
    return value if value is None else float(f"{value:.6g}") if math.isfinite(value) else "not finite"


def _heat(state: RunState) -> dict[str, Any] | None:
    """Every rank's and phase's, so that a filter needs no server: [key, row, bucket] as deflated 32-bit counts."""
    if not (heat := state.series.heat):
        return None
    lit = np.flatnonzero(np.any([counts.any(axis=1) for counts in heat.values()], axis=0))
    num_rows = max(int(lit.max(initial=0)), min(state.handshake.num_layers, MAX_LAYERS)) + 1
    cells = np.stack([counts[:num_rows, : state.series.num_buckets] for counts in heat.values()]).astype("<u4")
    return {"keys": list(heat), "rows": num_rows, "counts": packed(cells.tobytes())}
