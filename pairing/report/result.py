"""The result object: `result.json`, and what `--json` prints."""

import json
import math
import sys
from dataclasses import asdict
from statistics import median
from typing import Any

from pairing.probe.keys import Phase, Role
from pairing.store.events import FORMAT, Device, Diagnosed, Difference
from pairing.store.state import RunState
from pairing.verdict.evidence import Culprit
from pairing.verdict.rules import judge
from pairing.verdict.warnings import warnings_of

_REPLAY_FIELDS = {"step", "role", "unrepeated", "times", "wavered"}


def _capped(value: float) -> float:
    """JSON has no NaN or infinity. The largest float keeps a reader's `value > limit` true."""
    return value if math.isfinite(value) else sys.float_info.max


def tested_devices(state: RunState, role: Role) -> tuple[list[Device], list[Device]]:
    """The devices of a side's hosts that did, and did not, run a rank."""
    ranks = state.ranks[role].values()
    tested = {(joined.host, joined.device.id): joined.device for joined in ranks}
    present = {(joined.host, device.id): device for joined in ranks for device in joined.host_devices}
    return list(tested.values()), [device for key, device in present.items() if key not in tested]


def waiting_share(state: RunState) -> float | None:
    seconds = state.stepping_seconds
    return state.waiting_seconds / seconds if seconds and state.is_live_pair else None


def by_site_kind(state: RunState) -> list[dict[str, Any]]:
    """Frequency and severity for each phase and kind of site. Frequency needs a measured tensor."""
    compared = state.compared.by(lambda tally: (tally.phase, tally.kind))
    mismatched = state.mismatched.by(lambda tally: (tally.phase, tally.kind))
    rows = []
    for phase, kind in sorted(compared, key=lambda group: (list(Phase).index(group[0]), group[1])):
        seen, wrong = compared[phase, kind], mismatched.get((phase, kind))
        frequency = (wrong.elements / seen.elements if wrong.elements else None) if wrong else 0.0
        rows.append(
            {
                "phase": phase,
                "kind": kind,
                "compared": {"tensors": seen.tensors, "elements": seen.elements},
                "mismatched": {
                    "tensors": wrong.tensors if wrong else 0,
                    "elements": wrong.elements if wrong else 0,
                },
                "frequency": frequency,
                "severity": _capped(wrong.severity) if wrong and wrong.severity is not None else None,
            }
        )
    return rows


def _culprit(culprit: Culprit) -> dict[str, Any]:
    device = culprit.device
    return {
        "role": culprit.role,
        "host": culprit.host,
        "rank": culprit.rank,
        "device": device and device.id,
        "identity": device and device.model_dump(),
    }


def _attribution(culprit: Culprit | None) -> dict[str, Any]:
    return {"evidence": sorted({finding.kind for finding in culprit.findings}) if culprit else []}


def _first_divergence(state: RunState) -> dict[str, Any] | None:
    if (origin := state.first) is None:
        return None
    place = origin.mismatch.model_dump(include={"step", "phase", "site", "micro_batch", "occurrence"})
    place |= {"rank": origin.rank, "ranks": origin.ranks, "inputs_equal": origin.mismatch.inputs_equal}
    return place | _operator(state.diagnoses[0] if state.diagnoses else None, origin.mismatch.difference)


def _operator(found: Diagnosed | None, measured: Difference | None = None) -> dict[str, Any]:
    difference = found.difference if found else measured
    size = difference and {
        "elements": difference.elements,
        "size": difference.size,
        "largest": _capped(difference.largest),
        "severity": None if difference.severity is None else _capped(difference.severity),
    }
    return {"source": found and found.source, "op": found and found.op, "difference": size}


def _evidence(state: RunState) -> dict[str, Any] | None:
    evidence = state.evidence
    if not evidence.elements:
        return None
    flips = [
        {"dtype": dtype, "bit": bit, "field": part, "direction": direction, "count": count}
        for (dtype, bit, part, direction), count in sorted(evidence.flips.items())
    ]
    return vars(evidence) | {"flips": flips, "periods": sorted(evidence.periods)}


def _worker(state: RunState, role: Role) -> dict[str, Any]:
    tested, untested = tested_devices(state, role)
    first_rank = next(iter(state.ranks[role].values()), None)
    return {
        "host": state.hosts(role) if first_rank else None,
        "losses": [loss if math.isfinite(loss) else None for loss in state.losses[role]],
        "loss_spikes": state.spikes[role],
        "final_digest": state.final_digests.get(role),
        "devices_tested": [device.id for device in tested],
        "devices_not_tested": [device.id for device in untested],
        "environment": first_rank.software | first_rank.environment if first_rank else {},
    }


def result_of(state: RunState) -> dict[str, Any]:
    judgement = judge(state)
    compared, mismatched = state.compared.overall(), state.mismatched_overall()
    timed = state.step_seconds[1:] or state.step_seconds
    result = {
        "format": FORMAT,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "mode": state.job.mode if state.is_live_pair else None,
        "steps": state.steps,
        "injected": bool(state.injected),
        "compared": {"tensors": compared.tensors, "elements": compared.elements},
        "mismatched": {"tensors": mismatched.tensors, "elements": mismatched.elements},
        "first_divergence": _first_divergence(state),
        "culprit": judgement.culprit and _culprit(judgement.culprit),
        "attribution": _attribution(judgement.culprit) if state.first and state.is_live_pair else None,
        "warnings": list(map(asdict, warnings_of(state))),
        "wire_bytes": state.last_step.wire_bytes if state.last_step else 0,
        "step_seconds": median(timed) if timed else None,
        "waiting_share": waiting_share(state),
        "workers": {role: _worker(state, role) for role in state.started.roles},
        "replays": [replay.model_dump(include=_REPLAY_FIELDS) for replay in state.replays],
        "evidence": _evidence(state),
        "sites": by_site_kind(state),
    }
    if state.wcnts is not None:
        result["wcnts"] = _capped(state.wcnts)
    if (step := state.last_drift) and step.drift is not None:
        result["drift"] = _capped(step.drift)
        result["drift_by_layer"] = {layer: _capped(value) for layer, value in step.drift_by_layer.items()}
    if state.started.kind == "check":
        result["cause"] = state.diagnoses[0].cause.model_dump() if state.diagnoses else None
        result["causes"] = [
            found.cause.model_dump()
            | found.mismatch.model_dump(include={"step", "rank", "phase", "site"})
            | _operator(found)
            for found in state.diagnoses
        ]
    if state.covered:
        result["covered"] = state.covered.model_dump(exclude={"event"}) | {
            "ranks": len(state.ranks[state.started.roles[-1]])
        }
    if state.failure and state.failure.output:
        result["output"] = state.failure.output
    if state.job.guard:
        result["alarms"] = [alarm.model_dump(exclude={"event"}) for alarm in state.alarms]
    if state.interruptions:
        result["interruptions"] = [
            each.model_dump(exclude={"event", "output", "peer"}) if each else {} for each in state.interruptions
        ]
    if state.scores:
        result["scores"] = state.scores.model_dump(exclude={"event"})
    return result


def result_json(state: RunState) -> str:
    return json.dumps(result_of(state), indent=2, allow_nan=False) + "\n"
