"""A third machine's trace: where both sides repeat themselves, it can say which is wrong."""

from collections.abc import Iterable
from pathlib import Path

from pairing.compare.mismatch import Mismatch
from pairing.compare.streams import StreamId
from pairing.compare.trace import Trace, open_trace
from pairing.errors import UsageError
from pairing.probe.keys import Phase, ProbeKey, Role
from pairing.store.events import Joined, Voted
from pairing.store.from_streams import joined_events
from pairing.store.handshake import identifiers, in_environment, in_job, share_a_machine
from pairing.store.state import RunState


def open_voting_trace(path: Path) -> Trace:
    trace = open_trace(path)
    if trace.manifest.job.inject:
        raise UsageError(f"--trace {path} was recorded with injected faults, so it cannot vote")
    return trace


def vote(trace: Trace, state: RunState, first: Mismatch) -> Voted:
    if state.is_script:
        return Voted(abstained="a script's code, data or settings may differ for reasons other than hardware")
    if first.phase is Phase.INPUT:
        return Voted(abstained="an input is data, and not the result of a computation")
    recorded = {joined.rank: joined for joined in joined_events(Role.REFERENCE, trace.streams)}
    for joined in (joined for ranks in state.handshake.ranks.values() for joined in ranks.values()):
        if (theirs := recorded.get(joined.rank)) is None:
            return Voted(abstained=f"it has no rank {joined.rank}")
        if names := [name for name in in_job(theirs, joined) | in_environment(theirs, joined) if name != "ranks"]:
            return Voted(abstained=f"it differs from the {joined.role} in {', '.join(names)}")
    if state.handshake.differences(in_environment):
        return Voted(abstained="the sides' environments differ")

    key = ProbeKey(first.step, first.micro_batch, first.phase, first.site, first.occurrence, first.rank)
    probe = next((probe for probe in trace.streams[StreamId(0, first.rank)] if probe.key == key), None)
    if probe is None or first.desynchronized:
        return Voted(abstained="it does not hold that probe")
    outvoted = {first.reference_digest: Role.SUSPECT, first.suspect_digest: Role.REFERENCE}.get(probe.digest)
    if not outvoted:
        return Voted(abstained="it agrees with neither side")
    if _was_recorded_on(state, outvoted.peer, recorded.values()):
        return Voted(abstained=f"it was recorded on {state.hosts(outvoted.peer)}, which cannot vouch for itself")
    return Voted(against=outvoted)


def _was_recorded_on(state: RunState, role: Role, recorded: Iterable[Joined]) -> bool:
    """Any one identifier will do, since a reboot changes the boot id and a new container the name.

    Where the sides share a machine, as in a drill, only what tells them apart counts.
    """
    shared = identifiers(recorded) & identifiers(state.handshake.ranks[role].values())
    if all(share_a_machine(*pair) for pair in state.handshake.rank_pairs()):
        shared -= identifiers(state.handshake.ranks[role.peer].values())
    return bool(shared)
