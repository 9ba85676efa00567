"""Which nodes of a sweep are convicted, and which are still in dispute. A vote finds a suspect, and convicts nobody."""

from collections.abc import Iterator
from typing import NamedTuple

from pairing.sweep.nodes import Node, Pairing, Sweep
from pairing.sweep.sweep_events import Conviction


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
    for node in pairing.nodes.values():
        if pairing.ended:
            for place, again in pairing.ended.digests.items():
                if sweep.digest_of(node, place) != again == sweep.digest_of(pairing.peer_of(node), place):
                    yield node, place


def _convictions(sweep: Sweep, pairing: Pairing) -> Iterator[tuple[Node, Convicted]]:
    if pairing.ended and (conviction := pairing.ended.conviction):
        yield pairing.nodes[conviction.role], Convicted(pairing, conviction)
    for node, place in _failures_to_repeat(sweep, pairing):
        if place in node.dissent:
            device = node.devices[0] if len(node.devices) == 1 else None
            rank, seen_once = 0 if len(node.ranks) == 1 else None, len(node.dissent) == 1
            yield (
                node,
                Convicted(
                    pairing,
                    Conviction(role=pairing.role_of(node), rank=rank, device=device, seen_once=seen_once),
                    place,
                ),
            )
