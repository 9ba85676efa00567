"""A mismatch as it is stored, and the one rule for which of several came first."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from pairing.probe.keys import Phase, ProbeKey, Role
from pairing.record import Event, Record


class Difference(Record):
    """How two tensors differ, element by element."""

    dtype: str
    size: int
    elements: int
    severity: float | None = None
    """Mean relative error, over the elements that are neither `from_zero` nor `non_finite`."""
    largest: float = 0
    from_zero: int = 0
    non_finite: int = 0
    zeroed: int = 0
    bits_set: tuple[int, ...] = ()
    bits_cleared: tuple[int, ...] = ()
    period: int | None = None


class Departure(Record):
    """What a diff knows of a tensor that rounding does not explain."""

    ratio: float
    tensor: str
    """Which one it is, in words."""
    pattern: str = ""
    remarks: tuple[str, ...] = ()
    """What else the two sides do differently on the way to it."""
    operators: dict[Role, str] = {}
    """Where the two sides first run something else on the way to it, if they do."""
    sources: dict[Role, str] = {}


class Mismatch(Event):
    """One probe that differs. Only a bounded few are stored; `Step` counts them all."""

    event: Literal["mismatch"] = "mismatch"
    step: int
    ordinal: int
    """Its place in the suspect's step. For a probe that the suspect lacks, that of the next one that both have."""
    rank: int
    phase: Phase
    site: str
    micro_batch: int = 0
    occurrence: int = 0
    reference_digest: int = 0
    suspect_digest: int = 0
    desynchronized: bool = Field(default=False, alias="parted")
    """Only one side has this probe, or its shape or type differs."""
    only_on: Role | None = None
    reference_ordinal: int | None = None
    is_received: bool = False
    is_saved: bool = False
    """No probe, but a file that the script wrote, or a tensor in one."""
    inputs_equal: bool | None = None
    difference: Difference | None = None
    departure: Departure | None = None
    fetch_failed: bool = False
    """The reference's tensor never arrived with its digest, so nothing was measured or overwritten."""

    @property
    def key(self) -> ProbeKey:
        return ProbeKey(self.step, self.micro_batch, self.phase, self.site, self.occurrence, self.rank)

    @property
    def position(self) -> tuple[int, int]:
        return self.step, self.ordinal

    @property
    def order(self) -> tuple[int, int, bool, int]:
        """Within one rank."""
        return self.step, self.ordinal, self.only_on is not Role.REFERENCE, self.ordinal_on(Role.REFERENCE)

    def ordinal_on(self, role: Role) -> int:
        return self.ordinal if role is Role.SUSPECT or self.reference_ordinal is None else self.reference_ordinal


STAGE_CHECKSUM, WHOLE_STAGE = "(roll-up digest)", 2**31
"""The site and ordinal of a mismatch that only the checksum of a whole stage has shown."""


@dataclass(frozen=True)
class Divergence:
    """Where two runs first differ: the same probe, on one rank or on several together."""

    mismatches: tuple[Mismatch, ...]
    firsts: tuple[Mismatch, ...]
    """The first mismatch of every rank that has one in that step."""

    @property
    def mismatch(self) -> Mismatch:
        return self.mismatches[0]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(mismatch.rank for mismatch in self.mismatches)

    @property
    def rank(self) -> int | None:
        """Where several ranks first differ together, none is blamed."""
        return self.ranks[0] if len(self.ranks) == 1 else None

    def __str__(self) -> str:
        ranks = f"rank {self.rank}" if self.rank is not None else f"{len(self.ranks)} ranks together"
        mismatch = self.mismatch
        return f"step {mismatch.step}, {ranks}, {'saved' if mismatch.is_saved else mismatch.phase} {mismatch.site}"


def first_divergence(mismatches: Iterable[Mismatch]) -> Divergence | None:
    """By cause. Within a rank that is the earliest mismatch.

    Between ranks, order says little: a pipeline's second stage meets the first stage's error at its very first
    probe. So a tensor that was received, or whose inputs already differed, comes after any that a rank got wrong
    by itself. Of the rest, ranks that run the same probes pass errors on only to later ones.
    """
    firsts: dict[int, Mismatch] = {}
    for mismatch in mismatches:
        firsts[mismatch.rank] = min(firsts.get(mismatch.rank, mismatch), mismatch, key=lambda each: each.order)
    if not firsts:
        return None
    ordered = [firsts[rank] for rank in sorted(firsts)]
    first = min(ordered, key=_order_by_cause)
    together = (each for each in ordered if _order_by_cause(each) == _order_by_cause(first) and each.site == first.site)
    return Divergence(tuple(together), tuple(each for each in ordered if each.step == first.step))


def _order_by_cause(mismatch: Mismatch) -> tuple[int, bool, bool, int, int]:
    had_other_inputs = mismatch.inputs_equal is False
    # Among victims, an activation was sent before the gradient that came back for it.
    phase = list(Phase).index(mismatch.phase) if mismatch.is_received or had_other_inputs else 0
    return mismatch.step, mismatch.is_received, had_other_inputs, phase, mismatch.ordinal
