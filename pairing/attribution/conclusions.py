"""What the tests on a saved call show, with a witness or without one."""

import math
from enum import Enum, auto
from typing import Literal, NamedTuple

from pairing.attribution.attributions import Attribution, OperatorFindings, Tries
from pairing.attribution.in_words import describe_outcome
from pairing.attribution.operator_tests import (
    OperatorTest,
    ResultCounts,
    devices_of,
    error_rate,
    has_differed,
    has_erred_again,
    is_a_race,
    own_counts,
    sign_of_software,
    tests_against,
)
from pairing.attribution.requests import Bounds
from pairing.hardware.inventory import Device
from pairing.operators.vetted import is_vetted
from pairing.probe.keys import Role
from pairing.record import Record
from pairing.text import count

_CHANCE_OF_A_WRONG_CORRECTION = 1e-9
_SHORTEST_LEAD, _LONGEST_LEAD = 3, 64
Outcome = Literal["faulty", "diverged", "software", "not-reproduced", "undecided"]


class Varies(Enum):
    """When an operator varies on healthy hardware."""

    WITH_THREADS = auto()
    UNLESS_DETERMINISTIC = auto()
    ALWAYS = auto()


class Conclusion(NamedTuple):
    outcome: Outcome
    detail: str
    culprit: Role | None = None
    evidence: dict[OperatorTest, str] = {}
    varies: Varies = Varies.ALWAYS
    """If it is software."""

    @property
    def is_miscomputed(self) -> bool:
        return self.outcome in ("faulty", "diverged")


class Convicted(Record):
    role: Role
    """In the attribution. The witness can turn out to be the one that errs."""
    host: str
    rank: int
    device: Device
    core: int | None = None
    evidence: dict[OperatorTest, str]


def conclude(found: Attribution, bounds: Bounds | None) -> Conclusion:
    """The first rule that applies. `bounds` are of the suspect's usual result, if it was judged in float64."""
    assert found.operator
    name, is_trusted = found.operator.name, is_vetted(found.operator.name, found.operator.dtype)
    if convicted := _by_a_witness(found, name):
        return convicted
    if is_a_race(found):
        return Conclusion("software", sign_of_software(found) or "", varies=Varies.WITH_THREADS)
    if varies := varying_devices(found, Role.SUSPECT):
        counts, theirs = ResultCounts.of(varies), own_counts(found, Role.REFERENCE)
        odd = sum(each.runs - ResultCounts.of([each]).by_digest.most_common(1)[0][1] for each in varies)
        seen = f"in a new process, on one thread and equal inputs, {name} gave another result "
        seen += f"in {odd:,} of {counts.runs:,} runs"
        if theirs.varies:
            return Conclusion("diverged" if is_trusted else "software", f"{seen}, and it varies on another device too")
        if is_trusted:
            seen += ", which it does on no healthy device"
            return Conclusion("faulty", seen, Role.SUSPECT, {"repetition": seen})
        if len(varies) == len(devices_of(found, Role.SUSPECT)) > 1 and not theirs.runs:
            return Conclusion("software", f"{seen}, on every core; healthy devices are not known to repeat it")
        return Conclusion("undecided", f"{seen}, but no other device shows that a healthy one repeats it")
    if is_trusted and bounds and bounds.far_beyond:
        wrong = f"{name} gives one result every time, far beyond rounding in {count(bounds.far_beyond, 'element')}"
        others = (
            "every device that was tried gives the same" if not has_differed(found) else "no device gave a right one"
        )
        return Conclusion("diverged", f"{wrong}; {others}")
    if has_differed(found):
        return Conclusion("undecided", describe_outcome(found))
    return Conclusion(
        "not-reproduced", f"its saved call gave one result in {own_counts(found, Role.SUSPECT).runs:,} runs"
    )


def _by_a_witness(found: OperatorFindings, name: str) -> Conclusion | None:
    """A witness gives one result every time, within the float64 bound. The tests then count as they do in a pair."""
    against = {role: tests for role in Role if (tests := dict(tests_against(found, role)))}
    if len(against) != 1:
        return None
    ((role, tests),) = against.items()
    if any(check.beyond[role.peer] for check in found.float64.values()):
        return None
    ours, theirs = (error_rate(found, each, role) for each in (role, role.peer))
    seen = f"on equal inputs, {name} was wrong in {ours.wrong:,} of {ours.runs:,} runs there, "
    seen += f"and in none of {theirs.runs:,} on another device"
    return Conclusion("faulty", seen, role, tests)


def varying_devices(found: OperatorFindings, role: Role) -> list[Tries]:
    """Those that vary by themselves, and do not merely differ from one another."""
    return [each for each in devices_of(found, role) if each.is_own and ResultCounts.of([each]).varies]


def odd_core_and_witness(found: OperatorFindings, likely: int | None) -> tuple[int, int] | None:
    """Of a lone host, whose cores were all tried: two that disagree, the second of them steady."""
    counts = {each.core: ResultCounts.of([each]) for each in devices_of(found, Role.SUSPECT) if each.core is not None}
    steady = [core for core in counts if not counts[core].varies]
    for core in sorted(counts, key=lambda each: (not counts[each].varies, each != likely)):
        for witness in steady:
            if counts[core].other_than(counts[witness].usual):
                return core, witness
    return None


def lead_to_trust(found: OperatorFindings, culprit: Role, bounds: Bounds | None) -> int | None:
    """By how many runs a result must be ahead, even if all wrong runs agree. None if no lead is enough."""
    is_usually_right = has_erred_again(found, culprit) or (bounds and bounds.beyond == 0)
    if not is_usually_right or (rate := error_rate(found, culprit, culprit).interval[1]) >= 0.5:
        return None
    lead = math.ceil(math.log(_CHANCE_OF_A_WRONG_CORRECTION) / math.log(rate / (1 - rate)))
    return max(lead, _SHORTEST_LEAD) if lead <= _LONGEST_LEAD else None
