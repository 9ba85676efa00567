"""Whether a difference counts. `Alignment` only observes that bits differ; every layer that acts on it asks here."""

from pairing.compare.alignment import Pair
from pairing.config.comparison import EXACT_MODES, Mode

ROUNDING_RATIO, BUG_RATIO = 3, 10
"""An error up to the first of these multiples of its allowance is rounding, and one over the second is not."""


class Criterion:
    is_exact = True
    """Only then do digests that stand for many tensors count, such as a stage's or a saved file's."""

    def counts(self, pair: Pair) -> bool:
        return pair.differs


class _BeyondRounding(Criterion):
    is_exact = False

    def counts(self, pair: Pair) -> bool:
        return pair.ratio > BUG_RATIO


EXACT = Criterion()
CRITERIA = dict.fromkeys(EXACT_MODES, EXACT) | {Mode.DIFF: _BeyondRounding()}
