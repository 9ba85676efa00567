"""A trace as the third witness: where both sides repeat themselves, it can say which is wrong."""

from pathlib import Path

from pairing.job.errors import UsageError
from pairing.job.keys import Phase, Role
from pairing.results.events import Mismatch, Voted
from pairing.results.state import RunState, differing
from pairing.results.stream_pair import joined_events
from pairing.results.streams import StreamId
from pairing.results.trace import Trace, open_trace


def open_witness(path: Path) -> Trace:
    trace = open_trace(path)
    if trace.manifest.job.inject:
        raise UsageError(f"--trace {path} was recorded with injected faults, so it is no witness")
    return trace


def vote(trace: Trace, state: RunState, first: Mismatch) -> Voted:
    recorded = {joined.rank: joined for joined in joined_events(Role.REFERENCE, trace.streams)}
    for joined in (joined for ranks in state.ranks.values() for joined in ranks.values()):
        if (theirs := recorded.get(joined.rank)) is None:
            return Voted(abstained=f"it has no rank {joined.rank}")
        facts = differing(theirs.identity | theirs.environment, joined.identity | joined.environment)
        if names := [name for name in facts if name not in ("command", "ranks")]:
            return Voted(abstained=f"it differs from the {joined.role} in {', '.join(names)}")
    if state.differences(lambda joined: joined.environment):
        return Voted(abstained="the sides' environments differ")

    # Labels first show in the loss, and the optimizer's settings in the update.
    if state.is_script and (first.phase in (Phase.INIT, Phase.INPUT, Phase.UPDATE) or first.site == "loss"):
        return Voted(abstained="a script's weights, data or settings may differ for reasons other than hardware")

    probes = trace.streams[StreamId(0, first.rank)].probes()
    probe = next((probe for probe in probes if (probe.key.step, probe.ordinal) == first.position), None)
    if probe is None or first.parted or (probe.key.phase, probe.key.site) != (first.phase, first.site):
        return Voted(abstained="it does not hold that probe")
    outvoted = {first.reference_digest: Role.SUSPECT, first.suspect_digest: Role.REFERENCE}.get(probe.digest)
    if not outvoted:
        return Voted(abstained="it agrees with neither side")
    losing, winning = (state.ranks[role][first.rank].host for role in (outvoted, outvoted.peer))
    if losing != winning == recorded[first.rank].host:
        return Voted(abstained=f"it was recorded on {winning}, which cannot vouch for itself")
    return Voted(against=outvoted)
