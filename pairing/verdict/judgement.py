"""The verdicts, their exit codes, and the form in which one is given."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from pairing.attribution.attributions import Attribution, attributions_of
from pairing.attribution.conclusions import Convicted
from pairing.attribution.operator_tests import OperatorTest
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.store.state import RunState
from pairing.text import with_its_host


class Verdict(StrEnum):
    MATCH = "match"
    WITHIN_ROUNDING = "within-rounding"
    DIVERGED = "diverged"
    FAULTY = "faulty"
    NOT_COMPARABLE = "not-comparable"
    INCONCLUSIVE = "inconclusive"
    WORKLOAD_FAILED = "workload-failed"


EXIT_CODES = {
    None: 0,
    Verdict.MATCH: 0,
    Verdict.WITHIN_ROUNDING: 0,
    Verdict.DIVERGED: 10,
    Verdict.FAULTY: 11,
    Verdict.NOT_COMPARABLE: 12,
    Verdict.INCONCLUSIVE: 13,
    Verdict.WORKLOAD_FAILED: 14,
}
GRAVEST_FIRST = (11, 10, 14, 12, 13, 0)


EvidenceKind = Literal["memory", "replay", "trace", OperatorTest]


@dataclass(frozen=True)
class Evidence:
    """One test that singles out a side."""

    kind: EvidenceKind
    role: Role
    sources: set[int]
    """The ranks of which one, at least, erred."""
    statement: str


@dataclass(frozen=True)
class Culprit:
    role: Role
    hosts: tuple[str, ...]
    """Empty where the error may have come from any of several."""
    rank: int | None
    device: Device | None
    core: int | None
    evidence: tuple[Evidence, ...]
    seen_once: bool
    attribution: Attribution | None
    """The one in which its operator erred again."""
    node: str | None = None
    """What a sweep calls it. Several of its nodes may have one host name."""

    @property
    def name(self) -> str | None:
        return with_its_host(self.node, self.host) if self.node else self.host

    @property
    def host(self) -> str | None:
        return ", ".join(self.hosts) or None


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict | None
    """None for an unpaired run that finished."""
    reason: str
    action: str
    """What to do next."""
    culprit: Culprit | None = None
    status: str = "finished"
    """What stands in place of a verdict, if there is none."""

    @property
    def word(self) -> str:
        return self.verdict or self.status

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]


def culprit_of(state: RunState, found: Convicted | None, attribution: int | None) -> Culprit | None:
    """Of a conviction by the tests on a saved call. `attribution` is their number."""
    if not (found and attribution):
        return None
    evidence = tuple(Evidence(kind, found.role, {found.rank}, said) for kind, said in found.evidence.items())
    tests = attributions_of(state).all[attribution - 1]
    return Culprit(found.role, (found.host,), found.rank, found.device, found.core, evidence, False, tests)


def is_out_of_service(state: RunState, culprit: Culprit) -> bool:
    """Not after one odd result of a script, since code outside torch can write to a tensor too."""
    return state.workload.is_deterministic or not culprit.seen_once


def action_against(state: RunState, culprit: Culprit, it: str = "it") -> str:
    steps = [f"take {it} out of service"] if is_out_of_service(state, culprit) else []
    return "; ".join([*steps, f"seen once: soak again before returning {it}"] if culprit.seen_once else steps)
