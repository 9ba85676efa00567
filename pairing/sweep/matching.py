"""Which nodes of a sweep are paired next."""

from collections.abc import Iterator

from pairing.probe.keys import Role
from pairing.sweep.disputes import Disputes
from pairing.sweep.nodes import Node, Sweep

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
