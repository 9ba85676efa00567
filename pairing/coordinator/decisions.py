"""The one decision of each step, taken between its gradients and its update. No I/O."""

import math
from dataclasses import dataclass

from pairing.config.options import Mode
from pairing.probe.keys import Role
from pairing.protocol.pairing_pb2 import Decision
from pairing.store.state import RunState
from pairing.verdict.evidence import culprit_of


@dataclass(frozen=True)
class StepStatus:
    step: int
    reference_loss: float
    elapsed_seconds: float
    scripted: bool
    """A user's script cannot replay a step, and has no step count of its own."""
    can_afford_drift: bool
    differs: bool
    """In this attempt. A mismatch from before a resume may have passed, and a replay would call it repeatable."""
    is_uneven: bool = False
    """Some of a script's ranks have ended, and others go on."""


def decide(state: RunState, now: StepStatus) -> tuple[Decision, str | None]:
    """What all ranks do next and, if that is to stop, why."""
    job, origin = state.job, state.origin_in(now.step)
    if origin and now.differs and not now.scripted and _may_replay(state, now.step):
        return Decision(action=Decision.REPLAY, step=now.step, ordinal=origin.mismatch.ordinal), None
    if why := _reason_to_stop(state, now):
        return Decision(action=Decision.STOP), why

    last = now.step == (job.steps if now.scripted else job.planned_steps)
    last |= now.elapsed_seconds >= (job.duration_seconds or math.inf)
    is_due = now.step % job.drift_every == 0 if job.drift_every else now.can_afford_drift
    # A script may end at any step, so the distance at its end is known only if it is always measured.
    is_due |= now.scripted and not (job.drift_every or job.steps or job.duration)
    measure = job.mode is Mode.DRIFT and state.paired and (last or is_due)
    decision = Decision(action=Decision.GO, last=last, measure_drift=measure, quiet=state.drifted_apart)
    if job.checkpoint_every and now.step % job.checkpoint_every == 0 and not last:
        decision.checkpoint_keeping = state.checkpoint.step if state.checkpoint else 0
    return decision, None


def order_inspection(state: RunState, step: int, *, differs: bool, scripted: bool) -> Decision | None:
    """What to ask the ranks before anything else is decided, where they `differ` since the last decision."""
    if not (differs and (first := state.first)):
        return None
    if scripted:
        is_fresh = not state.provenance and not first.mismatch.parted and first.mismatch.step >= step - 1
        step, ordinal = first.mismatch.position
        return Decision(action=Decision.INSPECT, step=step, ordinal=ordinal, ranks=first.ranks) if is_fresh else None
    # A state check goes with every replay, and with as many mismatches again that are not replayed.
    replayed, checked = ({each.step for each in events} for events in (state.replays, state.state_checks))
    is_due = _may_replay(state, step) or len(checked - replayed) < state.job.max_replays
    is_news = not (state.drifted_apart and checked)
    return Decision(action=Decision.INSPECT, step=step) if is_due and is_news and step not in checked else None


def _may_replay(state: RunState, step: int) -> bool:
    replayed = {replay.step for replay in state.replays}
    has_room = step not in replayed and len(replayed) < state.job.max_replays
    return has_room and bool(state.origin_in(step)) and not state.drifted_apart


def order_reruns(state: RunState) -> Decision | None:
    """After a paired script has ended: what both workers are to run again, if anything."""
    if not state.first or state.first.mismatch.parted or not state.job.max_replays:
        return None
    step, ordinal = state.first.mismatch.position
    return Decision(action=Decision.REPLAY, step=step, ordinal=ordinal, times=state.job.reruns, ranks=state.first.ranks)


def _reason_to_stop(state: RunState, now: StepStatus) -> str | None:
    if (culprit := culprit_of(state)) and culprit.role is Role.REFERENCE:
        return "the reference is at fault, and its values must not overwrite anything more"
    if now.is_uneven or any(mismatch.parted for mismatch in state.recent):
        return "the sides no longer run the same probes"
    if any(mismatch.fetch_failed for mismatch in state.recent):
        return "a tensor of the reference's did not arrive with its digest, so errors can no longer be told apart"
    if not math.isfinite(now.reference_loss):
        return "the reference's loss is not finite"
    if state.job.fail_fast and state.first:
        return "--fail-fast"
    return None
