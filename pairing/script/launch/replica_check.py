"""Finds the parameters and buffers that should be equal on several ranks of one run, and are not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from heapq import merge
from itertools import groupby, islice, repeat
from typing import NamedTuple

from pairing.compare.recorded_state import Item, entries
from pairing.compare.streams import Stream
from pairing.probe.keys import Phase

_Group = frozenset[int]
_Digests = dict[tuple[Phase, str], dict[int, int]]


class UnequalReplicas(NamedTuple):
    step: int
    site: str
    ranks: tuple[int, int]


def unequal_replicas(streams: Mapping[int, Stream], most_probes: int | None = None) -> UnequalReplicas | None:
    """Equal names and first weights do not make replicas: a pipeline's stages and a layer's experts can have those.

    Besides those that the script declares, ranks count that have had the same, changing gradient in two steps.
    """
    if len(streams) < 2:
        return None
    groups, isolated = (_declared(streams, item) for item in (Item.REPLICAS, Item.ISOLATED))
    earlier: dict[tuple[str, _Group], int] = {}
    for step, digests in _by_step(streams, most_probes):
        for (phase, site), by_rank in digests.items():
            if phase is Phase.INIT:
                groups[site] |= {each for each in isolated[site] if each in _equal_ranks(by_rank).values()}
            elif phase is Phase.REDUCED:
                for digest, group in _equal_ranks(by_rank).items():
                    is_equal = group in _equal_ranks(digests.get((Phase.UPDATE, site), {})).values()
                    if is_equal and earlier.setdefault((site, group), digest) != digest:
                        groups[site].add(group)
            elif ranks := _first_unequal(by_rank, groups[site]):
                return UnequalReplicas(step, site, ranks)
    return None


def unequal_declared_replicas(streams: Mapping[int, Stream], most_probes: int | None = None) -> UnequalReplicas | None:
    """Only those that DDP or a DTensor is meant to keep equal."""
    groups = _declared(streams, Item.REPLICAS)
    if groups and len(streams) > 1:
        for step, digests in _by_step(streams, most_probes):
            for (phase, site), by_rank in digests.items():
                if phase is Phase.UPDATE and (ranks := _first_unequal(by_rank, groups[site])):
                    return UnequalReplicas(step, site, ranks)
    return None


def drifting_buffers(streams: Mapping[int, Stream]) -> list[UnequalReplicas]:
    """Those that a step left unequal, in that order. One that never changes is each rank's own on purpose."""
    groups, found = _declared(streams, Item.BUFFER_REPLICAS), dict[str, UnequalReplicas]()
    values: dict[str, dict[int, int]] = defaultdict(dict)
    changes = (zip(repeat(rank), stream.state_changes()) for rank, stream in streams.items() if groups)
    for step, of_step in groupby(merge(*changes, key=lambda each: each[1][0]), key=lambda each: each[1][0]):
        changed = {(rank, *entry) for rank, (*_, state) in of_step for entry in entries(state, Item.BUFFER).items()}
        for rank, name, digest in changed:
            values[name][rank] = int(digest, 16)
        if step > 1:
            for name in sorted({name for _, name, _ in changed} - found.keys()):
                if ranks := _first_unequal(values[name], groups[name]):
                    found[name] = UnequalReplicas(step - 1, name, ranks)
    return list(found.values())


def _declared(streams: Mapping[int, Stream], item: Item) -> defaultdict[str, set[_Group]]:
    groups: defaultdict[str, set[_Group]] = defaultdict(set)
    for stream in streams.values():
        for site, listed in entries(stream.state_at(), item).items():
            groups[site] |= set(map(frozenset, listed))
    return groups


def _by_step(streams: Mapping[int, Stream], most_probes: int | None) -> Iterator[tuple[int, _Digests]]:
    probes = merge(*(islice(each, most_probes) for each in streams.values()), key=lambda probe: probe.key.step)
    for step, of_step in groupby(probes, key=lambda probe: probe.key.step):
        digests: _Digests = defaultdict(dict)
        for key, *_, digest, _ in of_step:
            if key.phase in (Phase.INIT, Phase.REDUCED, Phase.UPDATE) and not key.occurrence:
                digests[key.phase, key.site][key.rank] = digest
        yield step, digests


def _equal_ranks(by_rank: Mapping[int, int]) -> dict[int, _Group]:
    found: dict[int, set[int]] = defaultdict(set)
    for rank, digest in by_rank.items():
        found[digest].add(rank)
    return {digest: frozenset(ranks) for digest, ranks in found.items() if len(ranks) > 1}


def _first_unequal(by_rank: Mapping[int, int], groups: set[_Group]) -> tuple[int, int] | None:
    for ranks in sorted(sorted(group & by_rank.keys()) for group in groups):
        for other in ranks:
            if by_rank[other] != by_rank[ranks[0]]:
                return ranks[0], other
    return None
