"""Looks a digest up elsewhere in a run: whose batch, whose weights or whose moments it is."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, takewhile

from pairing.compare.streams import Stream
from pairing.probe.keys import CallKind, Phase, Probe, ProbeKey
from pairing.store.from_streams import Streams


def batches(stream: Stream, site: str) -> list[tuple[int, int]]:
    """The step and digest of each input of a model's training calls."""
    inputs = (each for each in stream if each.key.phase is Phase.INPUT and each.context.call is CallKind.TRAINING)
    return [(each.key.step, each.digest) for each in inputs if each.key.site == site]


def updates_with(stream: Stream, digest: int) -> list[ProbeKey]:
    return [probe.key for probe in stream if probe.key.phase is Phase.UPDATE and probe.digest == digest]


def optimizer_state_after(stream: Stream, step: int) -> dict[str, list[int]]:
    """By parameter: the digests of its latest update, less its own."""
    state: dict[str, list[int]] = {}
    for key, *_, digest, _ in takewhile(lambda probe: probe.key.step <= step, stream):
        if key.phase is Phase.UPDATE:
            state[key.site] = [*state[key.site], digest] if key.occurrence else []
    return state


def steps_with_the_loaded_weights(trace: Streams, resumed: Streams) -> tuple[list[int], bool]:
    """The steps after which most of the trace's weights are those that a run began with; and whether all are."""
    agreeing, num_loaded = Counter[int](), 0
    for identity in trace.keys() & resumed.keys():
        loaded = {each.key.site: each.digest for each in _first_step(resumed[identity]) if each.key.phase is Phase.INIT}
        num_loaded, equal = num_loaded + len(loaded), set[str]()
        for step, probes in groupby(trace[identity], key=lambda probe: probe.key.step):
            has_weights = False
            for key, *_, digest, _ in probes:
                if key.phase in (Phase.INIT, Phase.UPDATE) and not key.occurrence:
                    has_weights = True
                    (equal.add if loaded.get(key.site) == digest else equal.discard)(key.site)
            agreeing[step] += len(equal) if has_weights else 0
    most = max(agreeing.values(), default=0)
    return [step for step in sorted(agreeing) if most and agreeing[step] == most], most == num_loaded


def find_step_offset(trace: Streams, resumed: Streams) -> int:
    """Several steps have the same weights if the learning rate was 0. The batch that comes next then decides."""
    steps, _ = steps_with_the_loaded_weights(trace, resumed)
    if len(steps) > 1:
        identity = min(trace.keys() & resumed.keys())
        if first := next((each for each in _first_step(resumed[identity]) if each.key.phase is Phase.INPUT), None):
            followed = {step - 1 for step, digest in batches(trace[identity], first.key.site) if digest == first.digest}
            steps = sorted(followed.intersection(steps)) or steps
    return steps[0] if steps else 0


def _first_step(stream: Stream) -> Iterator[Probe]:
    return takewhile(lambda probe: probe.key.step <= 1, stream)
