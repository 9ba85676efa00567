"""The vote among the nodes of one environment, as their digests arrive. No I/O.

A round closes once no digest that is still to come could change its majority. From then on it takes 8 bytes.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pairing.sweep.nodes import Dissent


class Vote:
    def __init__(self, trace: Sequence[int] = ()) -> None:
        """A trace's digests are the majority's, and repeat after its last round."""
        self.rounds_done: dict[int, int] = {}
        self.majorities = array("Q")
        self._trace, self._num_compared = trace, 0
        # A set of nodes is an integer, with a bit for each.
        self._running = 0
        self._open: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        """By round and digest: the nodes that gave it."""

    def join(self, node: int) -> None:
        self.rounds_done[node] = 0
        self._running |= 1 << node

    def leave(self, node: int) -> None:
        self._running &= ~(1 << node)

    def rounds_compared(self, node: int) -> int:
        return self.rounds_done[node] if self._trace else min(self.rounds_done[node], self._num_compared)

    def cast(self, node: int, digest: int) -> Iterator[Dissent]:
        """Takes the digest of a node's next round."""
        self.rounds_done[node] = place = self.rounds_done[node] + 1
        if not self._trace and place > len(self.majorities):
            self._open[place][digest] |= 1 << node
        elif digest != (majority := (known := self._trace or self.majorities)[(place - 1) % len(known)]):
            yield Dissent(node=node, round=place, digest=digest, majority=majority)

    def close_rounds(self, num_to_come: int) -> Iterator[Dissent]:
        """`num_to_come` nodes have not said yet what their environment is."""
        while (place := len(self.majorities) + 1) in self._open:
            voters = self._open[place]
            leader, *others = sorted(voters, key=lambda digest: -voters[digest].bit_count())
            most, second = voters[leader].bit_count(), voters[others[0]].bit_count() if others else 0
            num_pending = (self._running & ~sum(voters.values())).bit_count() + num_to_come
            if num_pending and most <= second + num_pending:
                return
            self.majorities.append(leader)
            self._num_compared += bool(most > 1 or others)
            majority = leader if most > second else None
            for digest, nodes in self._open.pop(place).items():
                if digest != majority:
                    for node in _members(nodes):
                        yield Dissent(node=node, round=place, digest=digest, majority=majority)


def _members(nodes: int) -> Iterator[int]:
    while nodes:
        yield (highest := nodes.bit_length() - 1)
        nodes ^= 1 << highest
