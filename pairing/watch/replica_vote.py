"""Compares the digests of weights that several ranks should hold alike. It does no I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pairing.attribution.conclusions import Outcome
from pairing.text import count, some_of
from pairing.watch.messages import Weights
from pairing.watch.watch_events import Hit

_SECONDS_TO_GATHER = 3
_RANKS_NAMED = 8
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

    @property
    def is_tied(self) -> bool:
        return len(self.odd) == len(self.holders)

    def explain(self) -> tuple[Outcome, str]:
        listed = some_of([str(rank) for rank in sorted(rank for _, rank in self.odd)], _RANKS_NAMED)
        others = count(len(self.holders) - len(self.odd), "other replica")
        seen = f"among ranks {listed}, with no majority" if self.is_tied else f"on rank {listed} from {others}"
        if self.excuse:
            return "software", f"it differs {seen}; {self.excuse}"
        return (
            "undecided",
            f"it differs {seen}, by bad memory, a bad update, a bad collective, or the script's own doing",
        )


def by_device(hits: Sequence[Hit], *, is_tied: bool) -> list[Hit]:
    """One for each odd device. A tie is one hit, which has a device only if all of its ranks share that."""
    firsts = {(each.host, each.device): each for each in reversed(hits)}
    if is_tied:
        device = hits[0].device if len(firsts) == 1 else None
        return [hits[0].model_copy(update={"tied": tuple(sorted({each.host for each in hits})), "device": device})]
    leaders = {each.host: each.rank for each in reversed(hits)}  # They go first, since only a few hits are kept.
    return sorted(firsts.values(), key=lambda each: (each.rank != leaders[each.host], each.rank))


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
