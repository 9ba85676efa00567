"""What became of an alarm as its step was computed again. Every rank has the same record of that."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pairing.compare.mismatch import Divergence


class Seen(NamedTuple):
    """Of one attempt, on all ranks."""

    alarms: dict[str, list[int]]
    """Each guard that raised the alarm, with the ranks on which it did."""
    is_finite: bool
    """Both its loss and its gradient are."""
    is_overflow: bool = False
    """Only of the gradient, under a GradScaler."""
    is_applied: bool = False
    departure: Divergence | None = None
    """Where the first attempt first differs from this replay."""
    checksum: int = 0
    """Of all that differs from the first attempt."""

    @property
    def is_alarming(self) -> bool:
        return bool(self.alarms) and not self.is_overflow


@dataclass
class Replays:
    step: int
    since: int | None
    """The step whose snapshot each replay began from. With none, only this step was computed again."""
    first: Seen
    later: list[Seen] = field(default_factory=list)

    @property
    def last(self) -> Seen:
        return self.later[-1] if self.later else self.first

    @property
    def last_occurred_twice(self) -> bool:
        return any(each.checksum == self.last.checksum for each in (self.first, *self.later[:-1]))

    @property
    def alarm_always_came(self) -> bool:
        return all(each.is_alarming for each in self.later)

    @property
    def all_agree(self) -> bool:
        return not any(each.departure for each in self.later)

    @property
    def odd_first(self) -> Divergence | None:
        """Where the first attempt had one value and every replay another. They may vary after that place."""
        values = {
            each.departure and tuple((x.key, x.reference_digest) for x in each.departure.mismatches)
            for each in self.later
        }
        return self.last.departure if len(values) == 1 else None
