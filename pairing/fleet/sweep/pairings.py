"""Which nodes of a sweep are paired next, and what the sweep keeps of a pairing's outcome."""

from collections import defaultdict
from collections.abc import Iterator

from pairing.config.rounds import place_of
from pairing.probe.keys import Role
from pairing.report.attribution import attribution_rows
from pairing.report.result import result_of
from pairing.store.events import Conviction, PairingEnded, Step
from pairing.store.folder import Journal
from pairing.store.state import RunState
from pairing.store.sweep import Node, Pairing, Sweep
from pairing.verdict.arbitration import own_counts
from pairing.verdict.disputes import Disputes
from pairing.verdict.evidence import Culprit
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge

_MOST_FAILED_REFERENCES = 3


def next_pairings(sweep: Sweep) -> Iterator[tuple[Node, Node]]:
    """Each suspect that is free, with a reference that is free. The caller begins one before it asks for the next."""
    disputes = Disputes(sweep)
    for suspect in sorted(sweep.nodes, key=lambda node: -len(node.dissent)):
        if suspect.is_free and disputes.is_suspect(suspect) and not _has_been_examined(suspect, disputes):
            tried = {pairing.peer_of(suspect) for pairing in suspect.pairings}
            others = [each for each in disputes.opponents_of(suspect) if not each.is_gone and each not in tried]
            # A node of the majority is worth waiting for.
            fewest = min((len(each.dissent) for each in others), default=0)
            if reference := next((each for each in others if each.is_free and len(each.dissent) == fewest), None):
                yield suspect, reference


def _has_been_examined(node: Node, disputes: Disputes) -> bool:
    """A pairing whose reference was convicted, or failed, has not settled anything about its suspect."""
    own = [each for each in node.pairings if each.role_of(node) is Role.SUSPECT]
    ends = [each.ended for each in own if each.ended and each.peer_of(node) not in disputes.convicted]
    return any(each.failed is not Role.REFERENCE for each in ends) or len(ends) >= _MOST_FAILED_REFERENCES


def outcome_of(pairing: Pairing, journal: Journal) -> PairingEnded:
    state = journal.state
    judgement, result = judge(state), result_of(state)
    kept = {name: result[name] for name in ("first_divergence", "attribution")}
    facts = [
        (name, f"{pairing.folder}/{text}" if name == "reproducer" else text)
        for name, text in attribution_rows(state, judgement.culprit)
    ]
    return PairingEnded(
        number=pairing.number,
        verdict=result["verdict"],
        reason=judgement.reason,
        action=judgement.action,
        conviction=judgement.culprit and _conviction(pairing, state, judgement.culprit),
        failed=state.failure and state.failure.role,
        digests=_digests(pairing, journal) if judgement.verdict is Verdict.MATCH else {},
        facts=facts,
        result=kept | {"reproducer": result["reproducer"] and f"{pairing.folder}/{result['reproducer']}"},
    )


def _round_of(pairing: Pairing, state: RunState, step: int) -> int:
    place = 1 if state.is_script else place_of(state.job, max(step, 1))[0]
    return pairing.rounds[(place - 1) % len(pairing.rounds)]


def _conviction(pairing: Pairing, state: RunState, culprit: Culprit) -> Conviction:
    found = culprit.attribution
    is_steady = found and not own_counts(found, culprit.role).varies
    return Conviction(
        **vars(culprit), steady_in=_round_of(pairing, state, found.mismatch.step) if found and is_steady else None
    )


def _digests(pairing: Pairing, journal: Journal) -> dict[int, int]:
    """Of the rounds that gave one value in all their repeats. A script has none, as its inputs are not known equal."""
    sums: dict[int, int] = defaultdict(int)
    for event in journal.folder.events():
        if isinstance(event, Step) and event.step and event.checksums:
            sums[place_of(journal.state.job, event.step)[0]] += event.checksums[Role.REFERENCE]
    values = defaultdict(set)
    for place, total in sums.items():
        values[pairing.rounds[(place - 1) % len(pairing.rounds)]].add(total % 2**64)
    return {place: min(each) for place, each in values.items() if len(each) == 1}
