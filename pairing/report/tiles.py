"""The tiles at the top of the page: each side, the progress, and what was compared."""

from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from pairing.probe.keys import Role
from pairing.report.facts import describe_device
from pairing.report.liveness import Liveness, Present
from pairing.report.panels import Tile
from pairing.store.state import RunState
from pairing.text import count


def side_tile(state: RunState, role: Role, liveness: Liveness, now: Present, *, is_culprit: bool) -> Tile:
    devices = state.handshake.devices(role)[0]
    models = Counter(each.name or each.kind for each in devices)
    lines = list(map(describe_device, devices)) if len(devices) < 2 else [f"{n} × {name}" for name, n in models.items()]
    doing = {"ended": "ended", "killed": "unknown"}.get(now.life) or liveness.nodes.get(role, now.life)
    host = state.hosts(role) if state.handshake.ranks[role] else "not joined"
    title = (state.kind.name_of(role) if state.compares else "node") + (" · culprit" if is_culprit else "")
    return Tile(title, host, [*lines, doing], style=f"{role}{' culprit' if is_culprit else ''}")


def step_tiles(state: RunState) -> Iterator[Tile]:
    planned, training, compared = state.workload.planned_steps, state.training, state.findings.compared.overall()
    goal = f" of {planned:,}" if planned else f" of a run of {state.job.duration}" if state.job.duration else ""
    share = share_done(state, training.steps / planned if planned else 0, training.last_step)
    yield Tile("Progress", f"step {training.steps:,}{goal}", [], share)
    if compared.tensors or state.findings.first:
        yield Tile("Compared", count(compared.tensors, "tensor"), [count(compared.elements, "element")])
        first = [f"first at {state.findings.first}"] if state.findings.first else []
        yield Tile("Mismatched", count(state.findings.mismatched_overall().tensors, "tensor"), first)


class Timed(Protocol):
    @property
    def time(self) -> float: ...


def share_done(state: RunState, of_work: float, latest: Timed | None) -> float | None:
    if state.ended and not state.ended.cut_short:
        return 1
    seconds = state.job.duration_seconds
    return min(max(of_work, (latest.time - state.started.time) / seconds if latest and seconds else 0), 1) or None
