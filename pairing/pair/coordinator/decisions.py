"""The one decision of each step, taken between its gradients and its update. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pairing.compare.mismatch import Mismatch
from pairing.config.comparison import Mode
from pairing.guards.alarms import was_skipped
from pairing.pair.protocol.pairing_pb2 import Decision
from pairing.pair.verdict.evidence import culprit_of
from pairing.probe.keys import Role
from pairing.store.events import Checkpointed
from pairing.store.state import RunState
from pairing.verdict.rules import rules_of

# However short a run is, its drift makes a curve.
_DRIFT_POINTS = 20


@dataclass(frozen=True)
class StepStatus:
    step: int
    reference_loss: float = 0
    elapsed_seconds: float = 0
    differs: bool = False
    """In this attempt. A mismatch from before a resume may have passed, and a replay would call it repeatable."""
    is_uneven: bool = False
    """Some of a script's ranks have ended, and others go on."""
    can_afford_drift: bool = False
    may_defer_update: bool = False


def decide(state: RunState, now: StepStatus) -> tuple[Decision, str | None]:
    """What all ranks do next and, if that is to stop, why."""
    job, first = state.job, state.findings.first_in(now.step)
    if first and now.differs and state.workload.wants_replay(now.step):
        # The built-in job's ranks all take the same probes, so each compares its replay up to the same one.
        ordinals = dict.fromkeys(range(state.num_ranks), first.mismatch.ordinal)
        return Decision(action=Decision.REPLAY, step=now.step, reference=ordinals, suspect=ordinals), None
    if why := _reason_to_stop(state, now):
        return Decision(action=Decision.STOP), why
    last = now.step >= (rules_of(state).last_step or math.inf) or now.elapsed_seconds >= (
        job.duration_seconds or math.inf
    )
    every = job.drift_every or math.ceil((state.workload.planned_steps or 0) / _DRIFT_POINTS)
    is_due = bool(every and now.step % every == 0) or (now.can_afford_drift and not job.drift_every)
    # A script may end at any step, so the distance at its end is known only if it is always measured.
    is_due |= state.workload.can_end_by_itself and not (job.drift_every or job.steps or job.duration)
    measure = job.mode is Mode.DRIFT and state.compares and (last or is_due)
    decision = Decision(action=Decision.GO, last=last, measure_drift=measure, quiet=state.findings.drifted_apart)
    if state.workload.saves_checkpoint_at(now.step) and not last:
        decision.checkpoint_keeping = saved.step if (saved := state.last(Checkpointed)) else 0
    else:
        decision.defer_update = now.may_defer_update and not last
    return decision, None


def order_inspection(state: RunState, step: int, *, differs: bool) -> Decision | None:
    """What to ask the ranks before anything else is decided, where they `differ` since the last decision."""
    first = state.findings.first if differs and rules_of(state).tests_hardware else None
    if not first or (probes := state.workload.to_inspect(step, first)) is None:
        return None
    return _about(probes, Decision.INSPECT) if probes else Decision(action=Decision.INSPECT, step=step)


def order_reruns(state: RunState) -> Decision | None:
    """After a paired script has ended: what both workers are to run again, if anything."""
    first = state.findings.first
    if state.workload.replays_in_place or not (first and state.job.max_replays and rules_of(state).tests_hardware):
        return None
    return _about(first.mismatches, Decision.REPLAY, times=state.job.reruns)


def order_logged_reruns(state: RunState, mismatch: Mismatch) -> Decision:
    """Every rank logs its operators up to that probe, since any may have sent the wrong value."""
    on_each_rank = [mismatch.model_copy(update={"rank": rank}) for rank in range(state.num_ranks)]
    return _about(on_each_rank, Decision.ATTRIBUTE, times=state.job.reruns + 1)


def _about(mismatches: Sequence[Mismatch], action: "Decision.Action", times: int = 0) -> Decision:
    ours, theirs = ({each.rank: each.ordinal_on(role) for each in mismatches} for role in Role)
    return Decision(action=action, step=mismatches[0].step, reference=ours, suspect=theirs, times=times)


def _reason_to_stop(state: RunState, now: StepStatus) -> str | None:
    if (culprit := culprit_of(state)) and culprit.role is Role.REFERENCE:
        return "the reference is at fault, and its values must not overwrite anything more"
    if now.is_uneven:
        return "some of the script's ranks have ended, and others go on"
    if any(mismatch.fetch_failed for mismatch in state.findings.recent):
        return "a tensor of the reference's did not arrive with its digest, so errors can no longer be told apart"
    if not (math.isfinite(now.reference_loss) or was_skipped(state, now.step)):
        return "the reference's loss is not finite"
    if state.job.fail_fast and state.findings.first:
        return "--fail-fast"
    return None
