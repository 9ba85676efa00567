"""Which nodes of a sweep are convicted, and which are still in dispute. A vote finds a suspect, and convicts nobody."""

from collections.abc import Iterator
from typing import NamedTuple

from pairing.store.events import Conviction
from pairing.store.sweep import Node, Pairing, Sweep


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
        for pairing in sweep.pairings:
            for node, convicted in _convictions(sweep, pairing):
                self.convicted.setdefault(node, convicted)
                if wrong_round := convicted.conviction.steady_in:
                    for other in self.group_of(node):
                        is_alike = other.dissent.get(wrong_round) == node.dissent.get(wrong_round)
                        if is_alike and other.rounds_compared >= wrong_round:
                            self.like_a_convicted.setdefault(other, (node, wrong_round))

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
        return node in self.like_a_convicted or bool(node.dissent and any(self.opponents_of(node)))

    def unconfirmed_rounds(self, node: Node) -> list[int]:
        """Those in which no other node that is clear gave its digest."""
        clear = [each for each in self.group_of(node) if each is not node and each not in self.convicted]
        return [
            disputed
            for disputed, digest in node.dissent.items()
            if not any(each.dissent.get(disputed) == digest for each in clear)
        ]


def _convictions(sweep: Sweep, pairing: Pairing) -> Iterator[tuple[Node, Convicted]]:
    if not (ended := pairing.ended):
        return
    if ended.conviction:
        yield pairing.nodes[ended.conviction.role], Convicted(pairing, ended.conviction)
    # The rule for a replay: its first attempt differs from its later ones, and those give the peer's value.
    for role, node in pairing.nodes.items():
        for place, again in ended.digests.items():
            if node.dissent.get(place, again) != again == sweep.digest_of(pairing.nodes[role.peer], place):
                device = node.devices[0] if len(node.devices) == 1 else None
                rank, seen_once = 0 if len(node.ranks) == 1 else None, len(node.dissent) == 1
                conviction = Conviction(role=role, rank=rank, device=device, seen_once=seen_once)
                yield node, Convicted(pairing, conviction, place)
