"""What the tests on an isolated operator show: which side they single out, how often it errs, and on which core."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from pairing.attribution.attributions import OperatorFindings, Tries
from pairing.probe.keys import Role

OperatorTest = Literal["repetition", "float64", "shuffle", "other-devices"]
CHANCE_TO_CONVICT = 1e-6
_CHANCE_TO_NAME_A_CORE = 1e-3
_FEWEST_SHUFFLES = 2
_Z_95 = 1.96


@dataclass(frozen=True)
class ResultCounts:
    """The results of some devices, added up."""

    runs: int
    by_digest: Counter[int]

    @classmethod
    def of(cls, tries: Iterable[Tries]) -> "ResultCounts":
        listed = list(tries)
        return cls(sum(each.runs for each in listed), sum((Counter(dict(each.counts)) for each in listed), Counter()))

    @property
    def usual(self) -> int:
        return max(self.by_digest, key=self.by_digest.__getitem__, default=0)

    @property
    def varies(self) -> bool:
        return self.other_than(self.usual) > 0

    def other_than(self, digest: int) -> int:
        return self.runs - self.by_digest[digest]


@dataclass(frozen=True)
class ErrorRate:
    runs: int
    wrong: int

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        if not self.runs:
            return 0, 1
        centre = self.wrong + _Z_95**2 / 2
        spread = _Z_95 * math.sqrt(self.wrong * (self.runs - self.wrong) / self.runs + _Z_95**2 / 4)
        low, high = ((centre + sign * spread) / (self.runs + _Z_95**2) for sign in (-1, 1))
        return low if self.wrong else 0, high if self.wrong < self.runs else 1


def chance_of(errors: int, runs: int, clean_runs: int) -> float:
    """That all errors fell among `runs`, and none among `clean_runs`, if both are as likely to err (Fisher's test)."""
    total = runs + clean_runs
    ways = math.lgamma(runs + 1) - math.lgamma(runs - errors + 1)
    return math.exp(ways - math.lgamma(total + 1) + math.lgamma(total - errors + 1))


def devices_of(found: OperatorFindings, role: Role) -> list[Tries]:
    """Threads can race on healthy hardware, so only runs with one thread are evidence."""
    return [each for each in found.tries if each.role is role and each.threads == 1]


def own_counts(found: OperatorFindings, role: Role) -> ResultCounts:
    return ResultCounts.of(each for each in devices_of(found, role) if each.is_own)


def sides_that_vary(found: OperatorFindings) -> list[Role]:
    return [role for role in Role if own_counts(found, role).varies]


def has_differed(found: OperatorFindings) -> bool:
    """Whether the operator, run alone, has given more than one result."""
    threaded = ResultCounts.of(each for each in found.tries if each.threads > 1)
    return threaded.varies or ResultCounts.of(each for each in found.tries if each.is_own and each.threads == 1).varies


def has_erred_again(found: OperatorFindings, role: Role) -> bool:
    """Whether the other side gives one result every time, and this side has given another."""
    ours, theirs = own_counts(found, role), own_counts(found, role.peer)
    return theirs.runs > 0 and not theirs.varies and ours.other_than(theirs.usual) > 0


def erring_devices(found: OperatorFindings, role: Role) -> list[Tries]:
    right = right_result(found, role, role)
    return [each for each in devices_of(found, role) if ResultCounts.of([each]).other_than(right)]


def lone_core(found: OperatorFindings, role: Role) -> Tries | None:
    """The one core of that host that errs, if chance does not explain that."""
    erring, devices = erring_devices(found, role), devices_of(found, role)
    if len(erring) != 1 or erring[0].core is None:
        return None
    is_alone = _chance_that_it_alone_errs(found, erring[0], devices) * len(devices) < _CHANCE_TO_NAME_A_CORE
    return erring[0] if is_alone else None


def right_result(found: OperatorFindings, culprit: Role | None, role: Role) -> int:
    """That of the culprit's peer, if that showed the culprit to err. Otherwise a side is held to its own usual one."""
    return own_counts(found, culprit.peer if culprit and has_erred_again(found, culprit) else role).usual


def error_rate(found: OperatorFindings, role: Role, culprit: Role | None) -> ErrorRate:
    if not found.tries:
        return ErrorRate(0 if found.operator else found.block_tries, 0)
    core = lone_core(found, role) if role is culprit else None
    counts = ResultCounts.of([core]) if core else own_counts(found, role)
    return ErrorRate(counts.runs, counts.other_than(right_result(found, culprit if role is culprit else None, role)))


def sign_of_software(found: OperatorFindings) -> str | None:
    """An observation that would explain the mismatch with no fault in either node."""
    name = found.operator.name if found.operator else "the operator"
    if found.points_to_software:
        return found.obstacle
    if len(varying := sides_that_vary(found)) == len(Role):
        return f"{name} gives varying results on both sides"
    for each in found.tries:
        if each.threads > 1 and ResultCounts.of([each]).varies and each.role not in varying:
            return f"{name} gives varying results on the {each.role} with {each.threads} threads, and not with one"
    return None if _kernels_agree(found) else f"the sides run {name} with different kernels"


def tests_against(found: OperatorFindings, role: Role) -> Iterator[tuple[OperatorTest, str]]:
    """Each with what it observed. All need the other side to give one result every time."""
    if not has_erred_again(found, role):
        return
    if statement := _by_float64(found, role):
        yield "float64", statement
    if not _kernels_agree(found):  # Then the rounding may differ, and vary, for good reason.
        return
    if is_beyond_chance(found, role):
        yield "repetition", f"its result varies on the {role}, and never on the {role.peer}"
    if found.shuffles.get(role, 0) >= _FEWEST_SHUFFLES and not found.shuffles.get(role.peer):
        yield "shuffle", f"with its inputs rotated, elements changed on the {role} that the {role.peer} kept"
    if statement := _by_other_devices(found, role):
        yield "other-devices", statement


def is_beyond_chance(found: OperatorFindings, role: Role) -> bool:
    """That this side's result varies, and the other's does not."""
    ours, theirs = own_counts(found, role), own_counts(found, role.peer)
    errors = ours.other_than(theirs.usual if ours.by_digest[theirs.usual] else ours.usual)
    return not theirs.varies and len(Role) * chance_of(errors, ours.runs, theirs.runs) < CHANCE_TO_CONVICT


def is_a_race(found: OperatorFindings) -> bool:
    """Whether chance cannot explain that only runs with several threads vary."""
    for each in (each for each in found.tries if each.threads > 1):
        counts, alone = ResultCounts.of([each]), own_counts(found, each.role)
        if not alone.varies and chance_of(counts.other_than(counts.usual), counts.runs, alone.runs) < CHANCE_TO_CONVICT:
            return True
    return False


def _kernels_agree(found: OperatorFindings) -> bool:
    """A profiler that saw none knows nothing."""
    return len(set(filter(None, found.kernels.values()))) <= 1


def _by_float64(found: OperatorFindings, role: Role) -> str | None:
    if len(checks := list(found.float64.values())) < len(Role) or not math.isclose(*(each.norm for each in checks)):
        return None
    if not all(each.beyond[role] and not each.beyond[role.peer] for each in checks):
        return None
    return (
        f"by float64 on both hosts, the {role}'s result is beyond the rounding bound in "
        f"{min(each.beyond[role] for each in checks):,} of its elements, and the {role.peer}'s in none"
    )


def _by_other_devices(found: OperatorFindings, role: Role) -> str | None:
    """They must be unanimous. A CPU's cores often share a defect, so there one of the accused host's own must vote."""
    ours, theirs, erring = devices_of(found, role), devices_of(found, role.peer), erring_devices(found, role)
    if len(erring) != 1 or ResultCounts.of(theirs).varies:
        return None
    num_voters, is_cpu = len(ours) + len(theirs) - len(Role), erring[0].core is not None
    if not num_voters or (is_cpu and len(ours) == 1):
        return None
    if _chance_that_it_alone_errs(found, erring[0], ours + theirs) >= CHANCE_TO_CONVICT:
        return None
    kind = "core" if is_cpu else "device"
    return f"every other {kind} that was tried gives the {role.peer}'s result, and one {kind} of the {role} does not"


def _chance_that_it_alone_errs(found: OperatorFindings, erring: Tries, among: list[Tries]) -> float:
    errors = ResultCounts.of([erring]).other_than(right_result(found, erring.role, erring.role))
    return chance_of(errors, erring.runs, ResultCounts.of(among).runs - erring.runs)
