"""The tiles at the top of the page: each side, the progress, and what was compared."""

import math
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from pairing.probe.keys import Role
from pairing.report.facts import describe_device
from pairing.report.liveness import Liveness, Present
from pairing.report.panels import Tile
from pairing.store.events import WorkerJoined
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.judgement import Culprit


def side_tile(state: RunState, role: Role, liveness: Liveness, now: Present, culprit: Culprit | None) -> Tile:
    devices = state.handshake.devices(role)[0]
    models = Counter(each.name or each.kind for each in devices)
    lines = list(map(describe_device, devices)) if len(devices) < 2 else [f"{n} × {name}" for name, n in models.items()]
    doing = {"ended": "ended", "killed": "unknown"}.get(now.life) or liveness.nodes.get(role, now.life)
    has_joined = state.handshake.ranks[role] or any(each.role is role for each in state.all(WorkerJoined))
    host, lines = (state.hosts(role), [*lines, doing]) if has_joined else ("not joined", [])
    if culprit and culprit.name and culprit.host != state.handshake.hosts(role):  # Its other hosts are not accused.
        host, lines = culprit.name, [*([describe_device(culprit.device)] if culprit.device else []), doing]
    title = (state.kind.name_of(role) if state.compares else "node") + (" · culprit" if culprit else "")
    return Tile(title, host, lines, style=f"{role}{' culprit' if culprit else ''}")


def step_tiles(state: RunState) -> Iterator[Tile]:
    planned, training, compared = state.workload.planned_steps, state.training, state.findings.compared.overall()
    goal = f" of {planned:,}" if planned else f" of a run of {state.job.duration}" if state.job.duration else ""
    yield progress_tile(
        state, f"step {training.steps:,}{goal}", [], training.steps / (planned or math.inf), training.seconds
    )
    if compared.tensors or state.findings.first:
        yield Tile("Compared", count(compared.tensors, "tensor"), [count(compared.elements, "element")])
        first = [f"first at {state.findings.first}"] if state.findings.first else []
        yield Tile("Mismatched", count(state.findings.mismatched_overall().tensors, "tensor"), first)


def progress_tile(state: RunState, value: str, lines: list[str], share: float, seconds: float) -> Tile:
    """`share` is of the planned work. `seconds` are those that count towards a duration."""
    if (ended := state.ended) and not ended.cut_short:
        return Tile("Progress", value, lines, 1)
    if limit := state.job.duration_seconds:
        share = max(share, seconds / limit)
    if ended:
        lines = [*lines, f"stopped early: {ended.cut_short}"]
    elif limit:
        lines = [*lines, f"{timedelta(seconds=math.ceil(max(limit - seconds, 0)))} left"]
    return Tile("Progress", value, lines, min(share, 1) or None)
