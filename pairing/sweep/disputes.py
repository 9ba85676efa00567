"""Which nodes of a sweep are convicted, which are still in dispute, and which are paired next.

A vote finds a suspect, and convicts nobody.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pairing.probe.keys import Role
from pairing.sweep.nodes import Conviction, Node, Pairing, Sweep

_MOST_FAILED_REFERENCES = 3


class Convicted(NamedTuple):
    pairing: Pairing
    conviction: Conviction
    replayed_round: int | None = None
    """Where the pairing found nothing, and itself serves as the replay of that round."""


class Disputes:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self.convicted: dict[Node, Convicted] = {}
        self.like_a_convicted: dict[Node, tuple[Node, int]] = {}
        """Nodes that gave a convicted node's wrong digest, with that node and the round."""
        self.unrepeated: dict[Node, tuple[Node, int]] = {}
        """Likewise for a majority's digest that its node did not repeat. Many nodes do not slip alike by chance."""
        for pairing in sweep.pairings:
            for node, convicted in _convictions(sweep, pairing):
                self.convicted.setdefault(node, convicted)
                if wrong_round := convicted.conviction.steady_in:
                    self.like_a_convicted = self._alike(node, wrong_round) | self.like_a_convicted
            for node, place in _failures_to_repeat(sweep, pairing):
                if place not in node.dissent and node not in self.unrepeated:
                    self.unrepeated = self._alike(node, place) | self.unrepeated

    def _alike(self, node: Node, place: int) -> dict[Node, tuple[Node, int]]:
        voters = (each for each in self.group_of(node) if each.rounds_compared >= place)
        return {each: (node, place) for each in voters if each.dissent.get(place) == node.dissent.get(place)}

    def group_of(self, node: Node) -> list[Node]:
        return [] if node.group is None else self._sweep.groups[node.group]

    def opponents_of(self, node: Node) -> Iterator[Node]:
        """The nodes that gave another digest, and that nothing speaks against."""
        for other in self.group_of(node):
            if other not in self.convicted and other not in self.like_a_convicted and any(node.rounds_unlike(other)):
                yield other

    def is_suspect(self, node: Node) -> bool:
        if node in self.convicted:
            return False
        is_in_doubt = node in self.like_a_convicted or node in self.unrepeated
        return is_in_doubt or bool(node.dissent and any(self.opponents_of(node)))

    def unconfirmed_rounds(self, node: Node) -> list[int]:
        """Those in which no other node gave its digest: none that is clear, and none in a pairing."""
        replayed = {each for pairing in node.pairings if pairing.ended for each in pairing.ended.digests.items()}
        others = self.group_of(node)
        return [
            place
            for place, digest in node.dissent.items()
            if (place, digest) not in replayed
            and not any(
                each.dissent.get(place) == digest for each in others if each is not node and each not in self.convicted
            )
        ]

    def are_too_many_to_explain(self, node: Node, rounds: list[int]) -> bool:
        """By the other nodes' convictions. A fault that did not recur explains one round."""
        found = [self.convicted[each] for each in self.group_of(node) if each in self.convicted]
        return len(rounds) > 1 and all(each.conviction.seen_once or each.replayed_round for each in found)


def _failures_to_repeat(sweep: Sweep, pairing: Pairing) -> Iterator[tuple[Node, int]]:
    """The rule for a replay: a node's first attempt at a round differs from its later ones, which give its peer's."""
    if pairing.ended:
        for node in pairing.nodes.values():
            for place, again in pairing.ended.digests.items():
                if sweep.digest_of(node, place) != again == sweep.digest_of(pairing.peer_of(node), place):
                    yield node, place


def _convictions(sweep: Sweep, pairing: Pairing) -> Iterator[tuple[Node, Convicted]]:
    if pairing.ended and (conviction := pairing.ended.conviction):
        yield pairing.nodes[conviction.role], Convicted(pairing, conviction)
    for node, place in _failures_to_repeat(sweep, pairing):
        if place in node.dissent:
            device = node.devices[0] if len(node.devices) == 1 else None
            rank = 0 if len(node.ranks) == 1 else None
            found = Conviction(role=pairing.role_of(node), rank=rank, device=device, seen_once=len(node.dissent) == 1)
            yield node, Convicted(pairing, found, place)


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
