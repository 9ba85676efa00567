"""Builds the result object: `result.json`, and what `--json` prints."""

import json
import math
from collections.abc import Iterator
from statistics import median
from typing import Any

from pairing.compare.mismatch import Mismatch
from pairing.compare.tallies import Total
from pairing.probe.keys import Phase, Role
from pairing.report.attribution import attribution_result, leading_attribution
from pairing.report.schema import (
    CulpritNode,
    FirstDivergence,
    NodeResult,
    Result,
    SiteResult,
    WorkerResult,
    WrongValues,
)
from pairing.report.sweep import deciding_pairing, error_rate_of
from pairing.store.events import FORMAT, Diagnosed, RunKind
from pairing.store.findings import Findings
from pairing.store.state import RunState
from pairing.store.sweep import Sweep
from pairing.verdict.disputes import Disputes
from pairing.verdict.evidence import Culprit
from pairing.verdict.rules import coverage_of, judge
from pairing.verdict.sweep import coverage_of_sweep, judge_nodes
from pairing.verdict.warnings import causes_of, warnings_of


def result_of(state: RunState) -> dict[str, Any]:
    judgement, findings, training = judge(state), state.findings, state.training
    timed, culprit = training.step_seconds[1:] or training.step_seconds, judgement.culprit
    found = leading_attribution(state, culprit)
    result = Result(
        format=FORMAT,
        verdict=judgement.verdict,
        reason=judgement.reason,
        mode=state.job.mode if state.is_pair else None,
        steps=training.steps,
        injected=bool(state.injected),
        compared=vars(findings.compared.overall()),
        mismatched=vars(findings.mismatched_overall()),
        first_divergence=_first_divergence(findings),
        culprit=culprit and _culprit(culprit),
        attribution=attribution_result(state, culprit) if findings.first and state.is_pair else None,
        reproducer=found.reproducer.folder if found and found.reproducer else None,
        warnings=warnings_of(state),
        wire_bytes=training.last_step.wire_bytes if training.last_step else 0,
        step_seconds=median(timed) if timed else None,
        waiting_share=waiting_share(state),
        workers={role: _worker(state, role) for role in state.kind.roles if not state.sweep},
        replays=map(vars, findings.replays),
        evidence=WrongValues.of(findings.bit_errors) if findings.bit_errors.elements else None,
        sites=by_site_kind(findings),
    )
    fields = result.model_dump(exclude_unset=True) | dict(_fields_that_apply(state))
    return Result.model_validate(fields).model_dump(mode="json", exclude_unset=True)


def result_json(state: RunState) -> str:
    return json.dumps(result_of(state), indent=2, allow_nan=False) + "\n"


def waiting_share(state: RunState) -> float | None:
    seconds = state.training.stepping_seconds
    return state.training.waiting_seconds / seconds if seconds and state.is_pair else None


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


def _fields_that_apply(state: RunState) -> Iterator[tuple[str, Any]]:
    training, diagnoses = state.training, causes_of(state)
    if training.wcnts is not None:
        yield "wcnts", training.wcnts
    if step := training.last_drift:
        yield from {"drift": step.drift, "drift_by_layer": step.drift_by_layer}.items()
    if diagnoses or state.kind in (RunKind.CHECK, RunKind.VERIFY):
        yield "cause", diagnoses[0].cause if diagnoses else None
        yield "causes", [vars(each.cause) | _location(each.mismatch, each) for each in diagnoses]
    if state.covered:
        yield (
            "covered",
            state.covered.model_dump(exclude={"event"}) | {"ranks": len(state.handshake.ranks[state.kind.roles[-1]])},
        )
    if state.output:
        yield "output", state.output
    if state.sweep:
        yield from _of_a_sweep(state, state.sweep)
    elif state.job.has_rounds:
        yield "rounds_covered", coverage_of(state)
    if state.job.guard:
        yield "alarms", [alarm.model_dump(exclude={"event"}) for alarm in training.alarms]
    if state.interruptions:
        yield "interruptions", [vars(each) if each else {} for each in state.interruptions]
    if training.scores:
        yield "scores", training.scores.model_dump(exclude={"event"})


def _of_a_sweep(state: RunState, sweep: Sweep) -> Iterator[tuple[str, Any]]:
    """The fields that tell of a mismatch are those of the gravest node's pairing."""
    disputes, nodes = Disputes(sweep), list[NodeResult]()
    for node, judgement in judge_nodes(state).items():
        pairing, rate = deciding_pairing(node, judgement, disputes), error_rate_of(node, judgement)
        found = pairing.ended.result if pairing and pairing.ended else {}
        if not nodes:
            yield from found.items()
        nodes.append(
            NodeResult(
                host=node.host,
                name=node.name,
                verdict=judgement.verdict,
                reason=judgement.reason,
                culprit=judgement.culprit and _culprit(judgement.culprit),
                devices=[device.id for device in node.devices],
                rounds=vars(rate) | {"interval": rate.interval},
                pairings=[each.folder for each in node.pairings],
                reproducer=found.get("reproducer"),
            )
        )
    yield from {"nodes": nodes, "rounds_covered": coverage_of_sweep(state)}.items()


def _location(mismatch: Mismatch, found: Diagnosed | None) -> dict[str, Any]:
    difference = found.difference if found else mismatch.difference
    operator = {"source": found and found.source, "op": found and found.op}
    return vars(mismatch) | operator | {"difference": difference and vars(difference)}


def _first_divergence(findings: Findings) -> FirstDivergence | None:
    if not (first := findings.first):
        return None
    location = _location(first.mismatch, findings.diagnoses[0] if findings.diagnoses else None)
    for found in findings.attributions:
        if found.operator and found.mismatch.key == first.mismatch.key:
            location |= {"op": found.operator.name, "source": found.operator.source}
    return FirstDivergence(**location | {"rank": first.rank, "ranks": first.ranks})


def _culprit(culprit: Culprit) -> CulpritNode:
    device, identity = (culprit.device.id, vars(culprit.device)) if culprit.device else (None, None)
    return CulpritNode(
        role=culprit.role, host=culprit.host, rank=culprit.rank, core=culprit.core, device=device, identity=identity
    )


def _worker(state: RunState, role: Role) -> WorkerResult:
    (tested, untested), training = state.handshake.devices(role), state.training
    first_rank = next(iter(state.handshake.ranks[role].values()), None)
    return WorkerResult(
        host=state.hosts(role) if first_rank else None,
        losses=[loss if math.isfinite(loss) else None for loss in training.losses[role]],
        loss_spikes=training.spikes[role],
        final_digest=training.final_digests.get(role),
        devices_tested=[device.id for device in tested],
        devices_not_tested=[device.id for device in untested],
        environment=first_rank.software | first_rank.environment if first_rank else {},
    )
