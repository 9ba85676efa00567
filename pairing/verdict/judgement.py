"""The verdicts, their exit codes, and the form in which one is given."""

from dataclasses import dataclass
from enum import StrEnum

from pairing.verdict.evidence import Culprit


class Verdict(StrEnum):
    MATCH = "match"
    DIVERGED = "diverged"
    FAULTY = "faulty"
    NOT_COMPARABLE = "not-comparable"
    INCONCLUSIVE = "inconclusive"
    WORKLOAD_FAILED = "workload-failed"


EXIT_CODES = {
    None: 0,
    Verdict.MATCH: 0,
    Verdict.DIVERGED: 10,
    Verdict.FAULTY: 11,
    Verdict.NOT_COMPARABLE: 12,
    Verdict.INCONCLUSIVE: 13,
    Verdict.WORKLOAD_FAILED: 14,
}
GRAVEST_FIRST = (11, 10, 14, 12, 13, 0)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict | None
    """None for an unpaired run that finished."""
    reason: str
    action: str
    """What to do next."""
    culprit: Culprit | None = None

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]
