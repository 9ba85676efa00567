"""Whether a difference counts. `Alignment` only observes that bits differ; every layer that acts on it asks here."""

from pairing.compare.alignment import Pair
from pairing.config.comparison import Mode


class Criterion:
    """This one is exact."""

    def counts(self, pair: Pair, severity: float | None = None) -> bool:
        """It is asked as soon as the digests are known, and again with the error's size if that is measured."""
        return pair.differs

    def counts_in_sum(self, ours: object, theirs: object) -> bool:
        """For digests that stand for many tensors, such as a stage's or the final parameters'."""
        return ours != theirs


EXACT = Criterion()
CRITERIA = dict.fromkeys(Mode, EXACT)
