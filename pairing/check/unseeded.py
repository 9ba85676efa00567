"""The commonest cause takes two launches: one that starts a generator as run 1 did, and one that does not."""

from typing import NamedTuple

from pairing.check import placing
from pairing.check.logged_runs import PIN_OF, LoggedRuns
from pairing.check.pins import pinned
from pairing.check.reruns import Reruns, is_gone, up_to
from pairing.check.subjects import Runs
from pairing.probe.keys import Role
from pairing.script.launch.instruments import Compiled, LaunchOptions, Tracing
from pairing.store.from_streams import StreamMismatch


class Unseeded(NamedTuple):
    fields: dict[str, object]
    """Of a `Diagnosed`."""
    is_the_only_cause: bool


def unseeded(
    generator: str, divergence: StreamMismatch, runs: Runs, onwards: LaunchOptions, reruns: Reruns
) -> Unseeded | None:
    """None if that generator is not the cause. `onwards` goes on past the divergence."""
    pin, first, other, attach = PIN_OF[generator], runs.first, runs.other, up_to(divergence, onwards)
    assert other
    # Under a log of operators, torch would run compiled code eagerly, and so round otherwise than run 1.
    trace_to = [] if first.is_compiled else placing.targets(divergence, Role.SUSPECT)
    as_first = pinned(onwards, [pin], first)
    as_first = as_first if first.is_compiled else as_first.logging(Tracing(trace_to, goes_on=True))
    seeded = reruns.against(first, as_first, f"starting {generator} as in run 1")
    if not (seeded.other and is_gone(divergence, seeded)):
        return None
    measured = attach.logging(Tracing(trace_to, measure_against=str(seeded.other.folder)))
    plain = reruns.launch(measured.with_pins(compiled=Compiled.EAGER), "finding the line that draws")
    logged = LoggedRuns(divergence, seeded.other, plain)
    draws = [each for each in placing.draws_of(divergence, plain) if each.generator == generator]
    # Another seed gives a third value. A difference that comes now and then often gives the same one again.
    if place := logged.place:
        if place.is_arithmetic or place.digest == divergence.mismatch.suspect_digest:
            return None
    elif trace_to or any(is_gone(divergence, Runs(each, plain, 0)) for each in (first, other)):
        return None
    if place and not (logged.shows(pin) or placing.follows_a_draw(divergence, place, draws)):
        again = reruns.against(other, pinned(attach, [pin], other), f"starting {generator} as in the later run")
        if not is_gone(divergence, again):
            return None
    fields = logged.fields()
    if not (fields.get("op") or logged.line):
        fields["source"] = draws[0].line if draws else None
    return Unseeded(fields, not seeded.pair(onwards.limit.step).first_divergence())
