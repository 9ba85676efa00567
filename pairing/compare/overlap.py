"""The part of two streams that can be compared, where one has resumed or only one has compiled some code."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain, groupby, takewhile

from pairing.probe.keys import CallKind, Phase, Probe

_OF_CALLS = (Phase.INPUT, Phase.FORWARD, Phase.BACKWARD)
_Name = tuple[Phase, str]


def resumed(
    reference: Iterator[Probe], suspect: Iterable[Probe], offset: int, passes: int
) -> tuple[Iterator[Probe], ...]:
    """The resumed run's initial weights are compared with the unbroken run's after step `offset`.

    It also lacks so many backward `passes` of the step after that.
    """
    weights: dict[str, int] = {}
    for probe in reference:
        if probe.key.step > offset:
            reference = chain([probe], reference)
            break
        if probe.key.phase in (Phase.INIT, Phase.UPDATE) and not probe.key.occurrence:
            weights[probe.key.site] = probe.digest

    def shifted() -> Iterator[Probe]:
        return (probe._replace(key=probe.key._replace(step=probe.key.step + offset)) for probe in suspect)

    # A second model first runs in a later step, but it too was loaded.
    initial = (each for each in shifted() if each.key.phase is Phase.INIT)
    loaded = [
        each._replace(digest=weights.get(each.key.site, 0))
        for each in initial
        if each.key.step == offset or each.key.site in weights
    ]
    rest = (
        probe
        for number, probe in _with_passes(reference)
        if number >= passes or probe.key.step > offset + 1 or probe.key.phase is Phase.INIT
    )
    return merge(loaded, rest, key=lambda probe: probe.key.step), shifted()


def passes_before_resume(reference: Iterable[Probe], suspect: Iterable[Probe], offset: int) -> int:
    """A checkpoint may be from between two micro-batches. The run then begins with a later one of its first step."""
    ours, theirs = _first_of_each_pass(reference, offset + 1), _first_of_each_pass(suspect, 1)
    fitting = [number for number, digest in enumerate(ours) if [digest] == theirs[:1]]
    return len(ours) - len(theirs) if len(ours) - len(theirs) in fitting else min(fitting, default=0)


def _first_of_each_pass(probes: Iterable[Probe], step: int) -> list[int]:
    so_far, firsts = takewhile(lambda probe: probe.key.step <= step, probes), dict[int, int]()
    for number, probe in _with_passes(each for each in so_far if each.key.step == step):
        if _may_begin_a_pass(probe):
            firsts.setdefault(number, probe.digest)
    return list(firsts.values())


def _with_passes(probes: Iterable[Probe]) -> Iterator[tuple[int, Probe]]:
    """Each with how many backward passes have ended before it."""
    number, has_gradients = 0, False
    for probe in probes:
        if has_gradients and _may_begin_a_pass(probe):
            number, has_gradients = number + 1, False
        has_gradients |= probe.key.phase is Phase.GRADIENT
        yield number, probe


def _may_begin_a_pass(probe: Probe) -> bool:
    return probe.key.phase in (Phase.INPUT, Phase.FORWARD) and probe.context.call is CallKind.TRAINING


def beside_compiled_code(own: Iterable[Probe], other: Iterable[Probe]) -> Iterator[Probe]:
    """Compiled code hides its calls, and is a call itself. So those that only this side has are marked as such."""
    others = groupby(other, key=lambda probe: probe.key.step)
    their_step, theirs = -1, dict[_Name, Counter[int]]()
    for step, probes in groupby(own, key=lambda probe: probe.key.step):
        while their_step < step and (entry := next(others, None)):
            their_step, theirs = entry[0], _digests_by_name(entry[1])
        listed = list(probes)
        yield from _with_surplus_marked(listed, theirs) if their_step == step else listed


def _digests_by_name(probes: Iterable[Probe]) -> dict[_Name, Counter[int]]:
    digests: dict[_Name, Counter[int]] = defaultdict(Counter)
    for probe in filter(_is_of_a_training_call, probes):
        digests[probe.key.phase, probe.key.site][probe.digest] += 1
    return digests


def _with_surplus_marked(probes: list[Probe], theirs: dict[_Name, Counter[int]]) -> Iterator[Probe]:
    """A module may be called both inside compiled code and outside it. The calls that agree are then kept."""
    surplus = {name: ours.total() - theirs[name].total() for name, ours in _digests_by_name(probes).items()}
    for probe in probes:
        if _is_of_a_training_call(probe) and surplus[name := (probe.key.phase, probe.key.site)] > 0:
            if theirs[name][probe.digest]:
                theirs[name][probe.digest] -= 1
            else:
                surplus[name] -= 1
                probe = probe._replace(context=probe.context._replace(call=CallKind.BESIDE_COMPILED))
        yield probe


def _is_of_a_training_call(probe: Probe) -> bool:
    return probe.key.phase in _OF_CALLS and probe.context.call is CallKind.TRAINING
