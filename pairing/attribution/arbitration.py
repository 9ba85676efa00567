"""Runs the tests on an isolated operator: on every device of both hosts, in float64, and with its inputs rotated."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pairing.attribution.attributions import Float64Check, OperatorFindings, Tries
from pairing.attribution.operator_tests import (
    ResultCounts,
    devices_of,
    erring_devices,
    has_differed,
    is_a_race,
    is_beyond_chance,
    own_counts,
    sides_that_vary,
)
from pairing.attribution.progress import CLEAN_TRIES, Progress, Steps, TesterId, ask, expect
from pairing.attribution.requests import (
    Compared,
    CompareOutputs,
    Loaded,
    OperatorCase,
    Outputs,
    Parcel,
    Repeat,
    Repeated,
    SendOutputs,
)
from pairing.operators.description import mask_from_text
from pairing.probe.keys import Role

_ROUND_RUNS = 1000
_RESULTS_STORED = 2
_SHARE_LEFT_OVER = 0.3
"""Of the budget: for float64, the shuffles and the reproducer."""


class Effort(NamedTuple):
    clean_runs: int = CLEAN_TRIES
    """After this many with no difference, it has not been reproduced."""
    fewest_runs: int = 2000
    """For a rate with a narrow interval, even where fewer would convict."""


def arbitrate(
    progress: Progress[Any],
    case: OperatorCase,
    devices: Sequence[TesterId],
    held: Iterable[str] = (),
    effort: Effort | None = None,
) -> Steps[None]:
    """The first device of each role is in question, and the rest only vote. A lone suspect only repeats.

    A tester also tries the other devices of its host, but for the GPUs whose ids are `held` by testers of their own.
    """
    firsts = {each.role: each for each in reversed(devices)}
    ranks = [firsts[role] for role in Role if role in firsts]
    others = [each for each in devices if each not in ranks and case.call.device != "cpu"]
    answers = yield dict.fromkeys([*ranks, *others], case)
    progress.count(kernels={each.role: tuple(expect(each, answers[each], Loaded).kernels) for each in ranks})
    voters = [each for each in others if isinstance(answers[each], Loaded)]
    yield from _repeat(progress, ranks, voters, tuple(held), effort or Effort())
    progress.store()
    varying, usual = sides_that_vary(progress.found), {own_counts(progress.found, each.role).usual for each in ranks}
    if ranks[1:] and (len(varying) == 1 or (not varying and len(usual) > 1)):
        yield from _compare(progress, ranks, varying)


def _repeat(
    progress: Progress[Any], ranks: list[TesterId], others: list[TesterId], held: tuple[str, ...], effort: Effort
) -> Steps[None]:
    reserve, tally = _SHARE_LEFT_OVER * progress.seconds_left, _Tally()
    while not progress.found.tries or (progress.round_seconds(reserve) and not _is_settled(progress.found, effort)):
        alone = Repeat(runs=min(_ROUND_RUNS, effort.clean_runs), seconds=progress.round_seconds(reserve))
        requests: dict[TesterId, Parcel] = dict.fromkeys(others, alone)
        for rank in ranks:
            core = _core_to_focus_on(progress.found, rank.role)
            requests[rank] = alone.model_copy(update={"on_other_devices": True, "held": held, "core": core})
        for rank, answer in (yield requests).items():
            if rank in ranks or isinstance(answer, Repeated):
                tally.add(rank.role, expect(rank, answer, Repeated), is_in_question=rank in ranks)
        progress.count(tries=tally.tries())


def _is_settled(found: OperatorFindings, effort: Effort) -> bool:
    roles = {each.role for each in found.tries}
    runs = min(own_counts(found, role).runs for role in roles)
    if not has_differed(found):  # If it took many runs of the block to see it, it may take many here.
        return runs >= max(effort.clean_runs, 10 * found.block_tries)
    varying = sides_that_vary(found)
    if (
        not varying
        and not is_a_race(found)
        and any(ResultCounts.of([each]).varies for each in found.tries if each.threads > 1)
    ):
        return False  # A rare fault may not have met a run with one thread yet.
    return runs >= effort.fewest_runs and (len(varying) != 1 or len(roles) == 1 or is_beyond_chance(found, varying[0]))


def _core_to_focus_on(found: OperatorFindings, role: Role) -> int | None:
    """On a host with many cores, an even share would give the one that has erred too few runs."""
    erring = erring_devices(found, role) if sides_that_vary(found) == [role] else []
    return erring[0].core if len(erring) == 1 else None


class _Tally:
    def __init__(self) -> None:
        self._counts: dict[Tries, Counter[int]] = defaultdict(Counter)

    def add(self, role: Role, answer: Repeated, *, is_in_question: bool) -> None:
        for each in answer.results:
            place = vars(each) | {"role": role, "is_own": each.is_own and is_in_question, "runs": 0, "counts": ()}
            self._counts[Tries(**place)].update({digest: count for (digest,), count in each.counts})

    def tries(self) -> tuple[Tries, ...]:
        """A fault may give a new result each time, so only those that the verdict asks about are listed."""
        sides: dict[Role, Counter[int]] = defaultdict(Counter)
        for place, counts in self._counts.items():
            sides[place.role].update(counts if place.is_own and place.threads == 1 else ())
        usual = {digest for counts in sides.values() for digest, _ in counts.most_common(1)}

        def listed(counts: Counter[int]) -> tuple[tuple[int, int], ...]:
            return tuple(
                (dict(counts.most_common(_RESULTS_STORED)) | {k: counts[k] for k in usual if k in counts}).items()
            )

        return tuple(
            place.model_copy(update={"runs": counts.total(), "counts": listed(counts)})
            for place, counts in self._counts.items()
        )


def _compare(progress: Progress[Any], ranks: list[TesterId], varying: list[Role]) -> Steps[None]:
    """Each side is given a result of the other's that differs from its own."""
    found = progress.found
    usual = {role: own_counts(found, role).usual for role in Role}
    requests = {each: SendOutputs(other_than=usual[each.role.peer] if each.role in varying else None) for each in ranks}
    outputs = {rank.role: answer for rank, answer in (yield from ask(requests, Outputs)).items()}

    def comparison(role: Role) -> CompareOutputs:
        return CompareOutputs(
            digest=outputs[role].digest,
            tensors=outputs[role.peer].tensors,
            core=next(each.core for each in devices_of(found, role) if each.is_own),
            shuffle_seconds=None if varying else progress.seconds_left / 4,
        )

    answers = yield from ask({each: comparison(each.role) for each in ranks}, Compared)
    compared = {rank.role: answer for rank, answer in answers.items()}
    progress.store(
        differences={role.peer: each.difference for role, each in compared.items() if each.difference},
        float64={
            role: Float64Check(beyond={role: each.float64[0], role.peer: each.float64[1]}, norm=each.float64[2])
            for role, each in compared.items()
            if each.float64
        },
        shuffles={role: _num_shuffles_failed(compared, role) for role in Role},
    )


def _num_shuffles_failed(compared: Mapping[Role, Compared], role: Role) -> int:
    """Those in which most of the elements that set the sides apart took the other side's values, on this side alone.

    A healthy kernel may round a rotated sum, or the end of a row, otherwise. So a change alone shows nothing. A fault
    that is tied to a position must also have struck new elements, once at least.
    """
    ours, theirs = compared[role].shuffles, compared[role.peer].shuffles
    differing, num_failed, has_spread = list(map(mask_from_text, compared[role].differing)), 0, False
    for name in (name for name in ours.keys() & theirs.keys() if theirs[name].is_close):
        odd, unlike_theirs = differing[ours[name].output], mask_from_text(ours[name].unlike_theirs)
        changed, changed_there = (mask_from_text(each[name].changed) for each in (ours, theirs))
        here_alone, there_alone = changed & ~changed_there, changed_there & ~changed
        are_most_corrected = 2 * (here_alone & odd & ~unlike_theirs).bit_count() > odd.bit_count()
        if are_most_corrected and here_alone.bit_count() > 4 * there_alone.bit_count():
            num_failed, has_spread = num_failed + 1, has_spread or bool(here_alone & ~odd)
    return num_failed if has_spread else 0
