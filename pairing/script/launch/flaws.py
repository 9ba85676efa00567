"""What one launch of a script shows by itself: that it did not train, or that its replicas differ."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

from pairing.compare.alignment import align
from pairing.compare.mismatch import Mismatch
from pairing.probe.keys import Phase, Probe
from pairing.script.launch.relaunch import Launch, as_rerun
from pairing.script.launch.replica_check import (
    UnequalReplicas,
    drifting_buffers,
    unequal_declared_replicas,
    unequal_replicas,
)
from pairing.script.launch.runner import Outcome
from pairing.store.diagnoses import Cause, Flawed, Untrained, Warned
from pairing.store.from_streams import last_finished_step

T = TypeVar("T")
_KIND = "replicas-differ"
_REDUCE = "check that every gradient is reduced, and that the model is called through its DDP wrapper"
_STEPS_TO_SHOW_AN_EFFECT = 20


class Unsettled(Exception):
    """A rerun could not be done, or differs even with nothing changed."""


def lack_of_training(outcome: Outcome) -> Iterator[Untrained]:
    endings = [stream.ending for stream in outcome.streams.values() if stream.ending and not outcome.failure]
    if first := next((each.not_finite for each in endings if each.not_finite), None):
        yield Untrained(detail=f"no step had finite gradients; the first tensor that is not finite is at {first}")
    elif any(each.has_optimizer for each in endings) and not last_finished_step(outcome.streams):
        yield Untrained(detail="the script made an optimizer, but that never stepped")


def unequal_parameters(outcome: Outcome, most_probes: int | None = None) -> Iterator[Flawed | Warned]:
    """Ranks that only look like replicas may be trained apart on purpose."""
    if found := unequal_declared_replicas(outcome.by_rank(), most_probes):
        yield _flaw(found, _describe(found), _REDUCE)
    elif found := unequal_replicas(outcome.by_rank(), most_probes):
        yield Warned(kind=_KIND, detail=f"{_describe(found)}; {_REDUCE}")


def unequal_buffers(outcome: Outcome, launch: Launch | None) -> Iterator[Flawed | Warned]:
    """A count or a statistic may differ by rank. So a rerun keeps the replicas equal, to see if gradients change."""
    if not (drifting := drifting_buffers(outcome.by_rank())):
        return
    last = min(last_finished_step(outcome.streams), drifting[-1].step + _STEPS_TO_SHOW_AN_EFFECT)

    def feed_training(buffers: Sequence[UnequalReplicas]) -> bool:
        again = launch and launch(
            as_rerun(outcome.options, last).with_pins(equalized_buffers=[b.site for b in buffers])
        )
        if not again or again.failure:
            raise Unsettled
        return any(
            pair.differs
            for rank, stream in outcome.by_rank().items()
            for pair in align(_gradients(stream, last), _gradients(again.by_rank().get(rank, ()), last))
        )

    try:
        if found := first_with_an_effect(drifting, feed_training):
            detail = f"{_describe(found)}, and the gradients change when it is kept equal"
            yield _flaw(found, detail, "reduce what updates that buffer over the ranks, or broadcast it")
    except Unsettled:
        yield Warned(kind=_KIND, detail=f"{_describe(drifting[0])}; no rerun could show whether training reads it")


def first_with_an_effect(changes: Sequence[T], have_an_effect: Callable[[Sequence[T]], bool]) -> T | None:
    """Each call is a launch. So all are tried at once, and only then bisected."""
    if not (changes and have_an_effect(changes)):
        return None
    if have_an_effect([]):
        raise Unsettled
    return changes[bisect_left(range(len(changes) - 1), True, key=lambda last: have_an_effect(changes[: last + 1]))]


def _gradients(probes: Iterable[Probe], last_step: int) -> Iterator[Probe]:
    so_far = takewhile(lambda probe: probe.key.step <= last_step, probes)
    return (probe for probe in so_far if probe.key.phase in (Phase.GRADIENT, Phase.REDUCED))


def _describe(found: UnequalReplicas) -> str:
    one, other = found.ranks
    return f"ranks {one} and {other} should hold the same {found.site}, but it differs after step {found.step}"


def _flaw(found: UnequalReplicas, detail: str, fix: str) -> Flawed:
    place = Mismatch(step=found.step, ordinal=0, rank=found.ranks[1], phase=Phase.UPDATE, site=found.site)
    return Flawed(mismatch=place, cause=Cause(kind=_KIND, detail=detail, confirmed=True, fix=fix))
