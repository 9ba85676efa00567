"""Builds the result object: `result.json`, and what `--json` prints."""

import json
import math
from collections.abc import Iterator
from statistics import median
from typing import Any

from pairing.attribution.attributions import attributions_of
from pairing.compare.mismatch import Mismatch
from pairing.compare.tallies import Total
from pairing.probe.keys import Phase, Role
from pairing.report.attribution_rows import leading_attribution
from pairing.report.facts import waiting_share
from pairing.report.run_view import RunView, view_for
from pairing.report.schema import CulpritNode, FirstDivergence, SiteResult, WorkerResult, WrongValues, result_model
from pairing.store.diagnoses import Covered, Diagnosed
from pairing.store.events import FORMAT, Scores
from pairing.store.findings import Findings
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit
from pairing.verdict.warnings import causes_of


def result_of(state: RunState) -> dict[str, Any]:
    view, findings, training = view_for(state), state.findings, state.training
    judgement = view.judgement
    timed, culprit = training.step_seconds[1:] or training.step_seconds, judgement.culprit
    found = leading_attribution(state, culprit)
    fields = {
        "format": FORMAT,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "mode": None,
        "steps": training.steps,
        "injected": bool(state.injected),
        "compared": vars(findings.compared.overall()),
        "mismatched": vars(findings.mismatched_overall()),
        "first_divergence": _first_divergence(state),
        "culprit": culprit and culprit_result(culprit),
        "attribution": None,
        "reproducer": found.reproducer.folder if found and found.reproducer else None,
        "warnings": list(view.rules.warnings()),
        "wire_bytes": training.last_step.wire_bytes if training.last_step else 0,
        "step_seconds": median(timed) if timed else None,
        "waiting_share": waiting_share(state),
        "workers": {role: _worker(state, role) for role in state.kind.roles if view.has_steps},
        "replays": map(vars, findings.replays),
        "evidence": WrongValues.of(findings.bit_errors) if findings.bit_errors.elements else None,
        "sites": by_site_kind(findings),
    }
    result = result_model().model_validate(fields | dict(_fields_that_apply(view)) | view.fields())
    return result.model_dump(mode="json", exclude_unset=True)


def result_json(state: RunState) -> str:
    return json.dumps(result_of(state), indent=2, allow_nan=False) + "\n"


def by_site_kind(findings: Findings) -> list[SiteResult]:
    compared, mismatched = (
        totals.by(lambda tally: (tally.phase, tally.kind)) for totals in (findings.compared, findings.mismatched)
    )
    rows = []
    for phase, kind in sorted(compared, key=lambda group: (list(Phase).index(group[0]), group[1])):
        seen, wrong = compared[phase, kind], mismatched.get((phase, kind), Total())
        frequency = wrong.elements / seen.elements if wrong.elements else None if wrong.tensors else 0.0
        counts: dict[str, Any] = {"compared": vars(seen), "mismatched": vars(wrong)}
        rows.append(SiteResult(phase=phase, kind=kind, frequency=frequency, severity=wrong.severity, **counts))
    return rows


def _fields_that_apply(view: RunView) -> Iterator[tuple[str, Any]]:
    state, training, diagnoses = view.state, view.state.training, causes_of(view.state)
    if training.wcnts is not None:
        yield "wcnts", training.wcnts
    if step := training.last_drift:
        yield from {"drift": step.drift, "drift_by_layer": step.drift_by_layer}.items()
    if diagnoses:
        yield "cause", diagnoses[0].cause
        yield "causes", [vars(each.cause) | _location(each.mismatch, each) for each in diagnoses]
    if covered := state.last(Covered):
        ranks = len(state.handshake.ranks[state.kind.roles[-1]])
        yield "covered", covered.model_dump(exclude={"event"}) | {"ranks": ranks}
    if view.rules.output:
        yield "output", view.rules.output
    if view.has_steps and (rounds := state.workload.rounds_covered()):
        yield "rounds_covered", rounds
    if state.interruptions:
        yield "interruptions", [vars(each) if each else {} for each in state.interruptions]
    if scores := state.last(Scores):
        yield "scores", scores.model_dump(exclude={"event"})


def _location(mismatch: Mismatch, found: Diagnosed | None) -> dict[str, Any]:
    difference = found.difference if found else mismatch.difference
    operator = {"source": found and found.source, "op": found and found.op}
    return vars(mismatch) | operator | {"difference": difference and vars(difference)}


def _first_divergence(state: RunState) -> FirstDivergence | None:
    if not (first := (findings := state.findings).first):
        return None
    location = _location(first.mismatch, findings.diagnoses[0] if findings.diagnoses else None)
    for found in attributions_of(state).all:
        if found.operator and found.mismatch.key == first.mismatch.key:
            location |= {"op": found.operator.name, "source": found.operator.source}
    if departure := first.mismatch.departure:
        operator = departure.operators.get(Role.SUSPECT, "").partition("(")[0]
        location |= vars(departure) | {"op": operator or None, "source": departure.sources.get(Role.SUSPECT)}
    return FirstDivergence(**location | {"rank": first.rank, "ranks": first.ranks})


def culprit_result(culprit: Culprit) -> CulpritNode:
    device, identity = (culprit.device.id, vars(culprit.device)) if culprit.device else (None, None)
    place = {"host": culprit.host, "node": culprit.node, "rank": culprit.rank, "core": culprit.core}
    return CulpritNode(role=culprit.role, device=device, identity=identity, **place)


def _worker(state: RunState, role: Role) -> WorkerResult:
    (tested, untested), training = state.handshake.devices(role), state.training
    first_rank = next(iter(state.handshake.ranks[role].values()), None)
    return WorkerResult(
        host=state.handshake.hosts(role) or None,
        losses=[loss if math.isfinite(loss) else None for loss in training.losses[role]],
        loss_spikes=training.spikes[role],
        final_digest=training.final_digests.get(role),
        devices_tested=[device.id for device in tested],
        devices_not_tested=[device.id for device in untested],
        environment=first_rank.software | first_rank.environment if first_rank else {},
    )
