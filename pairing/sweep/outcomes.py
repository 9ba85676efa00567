"""What a sweep keeps of a pairing's outcome."""

from collections import defaultdict

from pairing.attribution.operator_tests import own_counts
from pairing.pair.verdict.evidence import odd_result_of
from pairing.probe.keys import Role
from pairing.report.attribution_rows import attribution_rows
from pairing.report.result import result_of
from pairing.store.events import Step
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.sweep.jobs import rounds_of
from pairing.sweep.nodes import Conviction, Pairing, PairingEnded
from pairing.verdict.judgement import Culprit, Verdict
from pairing.verdict.rules import MAKE_ROOM, judge


def outcome_of(pairing: Pairing, state: RunState, folder: RunFolder) -> PairingEnded:
    judgement, result = judge(state), result_of(state)
    kept = {name: result[name] for name in ("first_divergence", "attribution")}
    return PairingEnded(
        number=pairing.number,
        verdict=result["verdict"],
        reason=judgement.reason,
        action=judgement.action,
        conviction=judgement.culprit and _conviction(pairing, state, judgement.culprit),
        odd_side=odd.role if (odd := odd_result_of(state)) else None,
        failed=state.failure and state.failure.role,
        digests=_digests(pairing, state, folder) if judgement.verdict is Verdict.MATCH else {},
        facts=attribution_rows(state, judgement.culprit, pairing.folder),
        result=kept | {"reproducer": result["reproducer"] and f"{pairing.folder}/{result['reproducer']}"},
    )


def unwritable_pairing(pairing: Pairing, why: str) -> PairingEnded:
    reason = f"That pairing could not begin: cannot write to {pairing.folder} in the run folder ({why})."
    return PairingEnded(number=pairing.number, verdict=Verdict.INCONCLUSIVE, reason=reason, action=MAKE_ROOM)


def _round_at(pairing: Pairing, place: int) -> int:
    """A pairing goes through its rounds again and again."""
    return pairing.rounds[(place - 1) % len(pairing.rounds)]


def _conviction(pairing: Pairing, state: RunState, culprit: Culprit) -> Conviction:
    steady_in = None
    if (found := culprit.attribution) and not own_counts(found, culprit.role).varies:
        steady_in = _round_at(pairing, rounds_of(state).place_of(found.mismatch.step))
    return Conviction(**vars(culprit), steady_in=steady_in)


def _digests(pairing: Pairing, state: RunState, folder: RunFolder) -> dict[int, int]:
    """Of the rounds that gave one value in all their repeats. A script has none, as its inputs are not known equal."""
    sums: dict[int, int] = defaultdict(int)
    for event in folder.events():
        if isinstance(event, Step) and event.step and event.checksums:
            sums[rounds_of(state).place_of(event.step)] += event.checksums[Role.REFERENCE]
    values = defaultdict(set)
    for place, total in sums.items():
        values[_round_at(pairing, place)].add(total % 2**64)
    return {place: min(each) for place, each in values.items() if len(each) == 1}
