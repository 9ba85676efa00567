"""The one decision of each step, taken between its gradients and its update. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pairing.compare.mismatch import Mismatch
from pairing.config.job import Mode
from pairing.probe.keys import Role
from pairing.protocol.pairing_pb2 import Decision
from pairing.store.state import RunState
from pairing.verdict.evidence import culprit_of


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
    if first and now.differs and not state.is_script and _may_replay(state, now.step):
        # The built-in job's ranks all take the same probes, so each compares its replay up to the same one.
        ordinals = dict.fromkeys(range(state.num_ranks), first.mismatch.ordinal)
        return Decision(action=Decision.REPLAY, step=now.step, reference=ordinals, suspect=ordinals), None
    if why := _reason_to_stop(state, now):
        return Decision(action=Decision.STOP), why
    last = now.step == state.planned_steps or now.elapsed_seconds >= (job.duration_seconds or math.inf)
    is_due = now.step % job.drift_every == 0 if job.drift_every else now.can_afford_drift
    # A script may end at any step, so the distance at its end is known only if it is always measured.
    is_due |= state.is_script and not (job.drift_every or job.steps or job.duration)
    measure = job.mode is Mode.DRIFT and state.is_pair and (last or is_due)
    decision = Decision(action=Decision.GO, last=last, measure_drift=measure, quiet=state.findings.drifted_apart)
    if job.checkpoint_every and now.step % job.checkpoint_every == 0 and not last:
        decision.checkpoint_keeping = state.checkpoint.step if state.checkpoint else 0
    else:
        decision.defer_update = now.may_defer_update and not last
    return decision, None


def order_inspection(state: RunState, step: int, *, differs: bool) -> Decision | None:
    """What to ask the ranks before anything else is decided, where they `differ` since the last decision."""
    findings = state.findings
    if not (differs and (first := findings.first)):
        return None
    if state.is_script:
        is_fresh = not findings.provenance and not first.mismatch.only_on and first.mismatch.step >= step - 1
        return _about(first.firsts, Decision.INSPECT) if is_fresh else None
    # A state check goes with every replay, and with as many mismatches again that are not replayed.
    replayed, checked = ({each.step for each in events} for events in (findings.replays, findings.state_checks))
    is_due = _may_replay(state, step) or len(checked - replayed) < state.job.max_replays
    is_news = not (findings.drifted_apart and checked)
    return Decision(action=Decision.INSPECT, step=step) if is_due and is_news and step not in checked else None


def order_reruns(state: RunState) -> Decision | None:
    """After a paired script has ended: what both workers are to run again, if anything."""
    first = state.findings.first
    if not (state.is_script and first and state.job.max_replays):
        return None
    return _about(first.mismatches, Decision.REPLAY, times=state.job.reruns)


def order_logged_reruns(state: RunState, mismatch: Mismatch) -> Decision:
    """Every rank logs its operators up to that probe, since any may have sent the wrong value."""
    on_each_rank = [mismatch.model_copy(update={"rank": rank}) for rank in range(state.num_ranks)]
    return _about(on_each_rank, Decision.ATTRIBUTE, times=state.job.reruns + 1)


def _about(mismatches: Sequence[Mismatch], action: "Decision.Action", times: int = 0) -> Decision:
    ours, theirs = ({each.rank: each.ordinal_on(role) for each in mismatches} for role in Role)
    return Decision(action=action, step=mismatches[0].step, reference=ours, suspect=theirs, times=times)


def _may_replay(state: RunState, step: int) -> bool:
    replayed = {replay.step for replay in state.findings.replays}
    has_room = step not in replayed and len(replayed) < state.job.max_replays
    return has_room and bool(state.findings.first_in(step)) and not state.findings.drifted_apart


def _reason_to_stop(state: RunState, now: StepStatus) -> str | None:
    if (culprit := culprit_of(state)) and culprit.role is Role.REFERENCE:
        return "the reference is at fault, and its values must not overwrite anything more"
    if now.is_uneven:
        return "some of the script's ranks have ended, and others go on"
    if any(mismatch.fetch_failed for mismatch in state.findings.recent):
        return "a tensor of the reference's did not arrive with its digest, so errors can no longer be told apart"
    if not (math.isfinite(now.reference_loss) or state.training.was_skipped(now.step)):
        return "the reference's loss is not finite"
    if state.job.fail_fast and state.findings.first:
        return "--fail-fast"
    return None
