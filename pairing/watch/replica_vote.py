"""Compares the digests of weights that several ranks should hold alike. It does no I/O."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pairing.watch.messages import Weights

_SECONDS_TO_GATHER = 3
Holder = tuple[int, int]
"""A node and a rank."""


@dataclass
class _Gathering:
    since: float
    size: int
    source: str | None
    excuse: str = ""
    digests: dict[Holder, int] = field(default_factory=dict)


class ComparedWeight(NamedTuple):
    name: str
    step: int
    source: str | None
    excuse: str
    holders: list[Holder]
    odd: list[Holder]
    """Those outside the majority. With no majority, all of them. Empty if they agree."""


class ReplicaVote:
    def __init__(self) -> None:
        self._open: dict[tuple[int, str, int], _Gathering] = {}

    def add(self, node: int, weights: Weights, now: float) -> None:
        for name, group, size, digest in weights.digests:
            gathering = self._open.setdefault((weights.step, name, group), _Gathering(now, size, weights.source))
            gathering.digests[node, weights.rank] = digest
            gathering.excuse = gathering.excuse or weights.excuse

    def forget(self) -> None:
        """After a restart, the same step has other weights."""
        self._open.clear()

    def close(self, now: float) -> Iterator[ComparedWeight]:
        """Ranks choose by their own budgets how much to send, so some of a group may never answer."""
        for key, each in list(self._open.items()):
            if len(each.digests) == each.size or now > each.since + _SECONDS_TO_GATHER:
                del self._open[key]
                usual, votes = Counter(each.digests.values()).most_common(1)[0]
                has_majority = 2 * votes > len(each.digests)
                odd = [holder for holder, digest in each.digests.items() if digest != usual or not has_majority]
                if len(each.digests) > 1:
                    yield ComparedWeight(key[1], key[0], each.source, each.excuse, list(each.digests), odd)
