"""Pairs what two runs saved. Files may be named by the time, so saves are known by their step and their tensors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_intdigest

from pairing.compare.streams import Save
from pairing.record import Record

_MOST_NAMED = 5000
_Key = tuple[int | None, frozenset[str]]


class Saved(Record):
    """A save of a paired script, on its way to the coordinator."""

    rank: int
    save: Save

    @classmethod
    def of(cls, rank: int, save: Save) -> "Saved":
        """Too many tensors for one message are digested as one."""
        if len(save.digests) > _MOST_NAMED:
            save = save._replace(digests={"a tensor": xxh3_64_intdigest(repr(sorted(save.digests.items())).encode())})
        return cls(rank=rank, save=save)


def unequal_saves(ours: Iterable[Save], theirs: Iterable[Save], step_offset: int = 0) -> Iterator[tuple[Save, str]]:
    """Each of theirs that differs, with its first such tensor. A save that one run alone makes is no difference."""
    earlier, later = _grouped(ours, 0), _grouped(theirs, step_offset)
    for (step, names), saves in later.items():
        partners = earlier.get((step, names), [])
        if len(partners) != len(saves) or (step is None and step_offset):
            continue
        # Threads may finish in any order, so a save is right if any of its partners is the same.
        for partner, save in zip(partners, saves, strict=True):
            if not any(save.digests == each.digests for each in partners):
                name = next(name for name, digest in save.digests.items() if digest != partner.digests[name])
                yield save._replace(step=step), name


def _grouped(saves: Iterable[Save], step_offset: int) -> dict[_Key, list[Save]]:
    groups = defaultdict(list)
    for save in saves:
        groups[None if save.step is None else save.step + step_offset, frozenset(save.digests)].append(save)
    return groups
