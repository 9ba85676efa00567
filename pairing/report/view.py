"""What the live page and the report show, as JSON."""

import math
import time
from collections import Counter
from typing import Any

from pairing.probe.keys import Phase, Role
from pairing.report.status import Liveness, status_of
from pairing.report.summary import describe_device, facts, number, warning_lines
from pairing.store.series import MAX_LAYERS
from pairing.store.state import RunState
from pairing.verdict.rules import host_of, judge

_RECENT_SHOWN = 20


def _node(state: RunState, role: Role, liveness: Liveness) -> dict[str, Any]:
    culprit = judge(state).culprit
    return {
        "role": role,
        "name": state.kind.name_of(role),
        "host": state.hosts(role) if state.handshake.ranks[role] else "not joined",
        "devices": [describe_device(device) for device in state.handshake.devices(role)[0]],
        "state": "ended" if state.ended else liveness.nodes.get(role, "running" if liveness.is_alive else "unknown"),
        "is_culprit": bool(culprit and culprit.role is role),
    }


def _progress(state: RunState) -> tuple[float | None, str]:
    planned, seconds = state.planned_steps, state.job.duration_seconds
    elapsed = (state.training.last_step.time if state.training.last_step else state.started.time) - state.started.time
    shares = [state.training.steps / planned if planned else 0, elapsed / seconds if seconds else 0]
    share = 1 if state.ended and not state.ended.cut_short else min(max(shares), 1) if planned or seconds else None
    goal = f" of {planned:,}" if planned else f" of a run of {state.job.duration}" if seconds else ""
    return share, f"step {state.training.steps:,}{goal}"


def _plain(value: float | None) -> float | str | None:
    return value if value is None else float(f"{value:.6g}") if math.isfinite(value) else "not finite"


def view_of(state: RunState, liveness: Liveness, rank: int | None = None, phase: Phase | None = None) -> dict[str, Any]:
    judgement, series, compared = judge(state), state.series, state.findings.compared.overall()
    status, reason = status_of(state, liveness)
    by_rank = Counter(dict.fromkeys(range(state.num_ranks), 0))
    for (of_rank, _), counts in series.heat.items():
        by_rank[of_rank] += int(counts.sum())
    flips: Counter[tuple[int, str]] = Counter()
    for (_, bit, _, direction), count in state.findings.bit_errors.flips.items():
        flips[bit, direction] += count
    share, progress = _progress(state)
    return {
        "time": time.time(),
        "status": status,
        "reason": reason,
        "host": host_of(state, judgement),
        "action": judgement.action if status == judgement.verdict else "",
        "warning": "" if state.ended else liveness.stalled or ("" if liveness.is_alive else "The run was killed."),
        "warnings": warning_lines(state),
        "ended": state.ended is not None,
        "injected": state.injected,
        "mode": state.job.mode if state.is_pair else state.kind,
        "isolated": state.findings.isolates_errors,
        "nodes": [_node(state, role, liveness) for role in state.kind.roles],
        "progress": {"share": share, "text": progress},
        "compared": {"tensors": compared.tensors, "elements": compared.elements},
        "mismatched": state.findings.mismatched_overall().tensors,
        "first": str(state.findings.first) if state.findings.first else None,
        "facts": facts(state),
        "width": series.width,
        "buckets": series.num_buckets,
        "layers": min(state.handshake.num_layers, MAX_LAYERS),
        "heat": series.heat_map(rank, phase),
        "lines": {name: list(map(_plain, line[: series.num_buckets])) for name, line in series.lines.items()},
        "ranks": sorted(by_rank.items()),
        "phases": list(Phase),
        "flips": [[bit, direction, count] for (bit, direction), count in sorted(flips.items())],
        "bit_fields": sorted({(bit, part) for _, bit, part, _ in state.findings.bit_errors.flips}),
        "recent": [
            [
                *(each.step, each.rank, each.phase, each.site),
                f"{each.difference.elements:,}" if each.difference else "–",
                number(each.difference.severity if each.difference else None),
            ]
            for each in list(reversed(state.findings.recent))[:_RECENT_SHOWN]
        ],
    }
