"""How often a user's step is replayed, and what its replays show. Such a step may vary by itself. No I/O."""

from pairing.compare.mismatch import Divergence
from pairing.guarded.kernel_tests import Tested
from pairing.guards.alarms import Answer
from pairing.guards.guard import Guard
from pairing.guards.replays import Replays
from pairing.guards.stepper import answer_on_equal_bits
from pairing.probe.keys import Phase
from pairing.text import count

AGREEING_REPLAYS = 10
"""A step that gives either of two results as often passes for corrupted once in a thousand alarms."""
MAX_REPLAYS = 14
_FEWEST_LOOK_BACKS = 3


def is_enough(replays: Replays, *, has_a_check_failed: bool) -> bool:
    first, last, num_replays = replays.first, replays.last, len(replays.later)
    if first.is_overflow and last.is_overflow and num_replays == 1:
        return True
    if replays.alarm_always_came and not has_a_check_failed:
        return replays.all_agree or num_replays >= 2 or bool(replays.since)
    if num_replays < _replays_needed(replays):
        return False
    return not last.is_alarming and (replays.last_occurred_twice or not has_a_check_failed)


def _replays_needed(replays: Replays) -> int:
    return max(AGREEING_REPLAYS // (replays.step + 1 - (replays.since or replays.step)), _FEWEST_LOOK_BACKS)


def answer(replays: Replays, guard: Guard, tested: Tested | None, doubt: str | None, num_ranks: int) -> Answer:
    """The first rule that applies. `doubt` is what else is known to differ between the attempts."""
    odd = replays.odd_first
    if tested and (found := tested.attribution) and tested.miscomputed:
        facts = {"operator": tested.operator, "reproducer": found.reproducer and found.reproducer.folder}
        if not tested.miscomputed.convicted:
            return Answer(outcome="unresolved", detail=f"on rank {tested.rank}, {tested.detail}", **facts)
        place = Answer.at(odd) if odd and odd.rank == tested.rank else Answer(outcome="corruption", rank=tested.rank)
        return place.model_copy(update=facts | {"detail": tested.detail})
    if tested and not tested.is_software and not (odd and not replays.last.is_alarming):
        return _unresolved(f"{tested.operator} failed a check in a replay on rank {tested.rank}, but {tested.detail}")
    if replays.all_agree or (replays.alarm_always_came and guard.name in replays.last.alarms):
        aside = "" if replays.all_agree else f"its bits varied from {_first_to_vary(replays)} on"
        found_again = answer_on_equal_bits(replays, guard)
        return found_again.model_copy(update={"detail": found_again.detail or aside})
    if why := _why_not_corruption(replays, tested, doubt, num_ranks):
        kept = "the alarm came again" if replays.last.is_alarming else "a replay that raised no alarm was kept"
        return _unresolved(f"{why}; {kept}")
    assert odd
    return Answer.at(odd).model_copy(update={"detail": f"{count(len(replays.later), 'replay')} agree there"})


def _why_not_corruption(replays: Replays, tested: Tested | None, doubt: str | None, num_ranks: int) -> str | None:
    if doubt:
        return doubt
    if not (odd := replays.odd_first):
        cause = f": {tested.detail}" if tested else ", as when the step is not deterministic"
        return f"the replays differ from one another, from {_first_to_vary(replays)} on{cause}"
    place, differs = odd.mismatch, f"the first attempt differs from its replays at {odd}"
    if odd.rank is None or (place.phase is Phase.REDUCED and num_ranks > 1):
        return f"{differs}, which singles out no rank"
    if place.desynchronized:
        return f"{differs}, where they took different paths"
    return change_between_steps(replays)


def change_between_steps(replays: Replays) -> str | None:
    """Where steps that were computed again seem to have had other inputs than the first time."""
    if not (replays.since and (departure := replays.last.departure)):
        return None
    place, is_earlier = departure.mismatch, departure.mismatch.step < replays.step
    # Replays from the present weights gave the first attempt's result, or that step had raised no alarm.
    in_forward = place.phase is Phase.FORWARD and (is_earlier or not replays.first.is_applied)
    at_once = is_earlier and place.step == replays.since and place.phase is not Phase.UPDATE
    if not (in_forward or at_once or place.phase is Phase.INPUT):
        return None
    what = "a weight, the optimizer's state, or a variable that the step reads"
    return f"the first attempt differs from its replays at {departure}, as when {what} has changed between steps"


def _first_to_vary(replays: Replays) -> Divergence:
    return min((each.departure for each in replays.later if each.departure), key=lambda each: each.mismatch.position)


def _unresolved(why: str) -> Answer:
    return Answer(outcome="unresolved", detail=why)
