"""A third machine's trace: where both sides repeat themselves, it can say which is wrong."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pairing.attribution.attributions import attributions_of
from pairing.compare.mismatch import Mismatch
from pairing.compare.streams import StreamId
from pairing.compare.trace import Trace, open_trace
from pairing.errors import UsageError
from pairing.pair.verdict.evidence import Voted, have_equal_environments
from pairing.probe.keys import Phase, Role
from pairing.store.folder import Journal
from pairing.store.from_streams import joined_events
from pairing.store.handshake import Joined, identifiers, in_environment, in_job, share_a_machine
from pairing.store.state import RunState


def open_voting_trace(path: Path) -> Trace:
    trace = open_trace(path)
    if trace.manifest.job.inject:
        raise UsageError(f"--trace {path} was recorded with injected faults, so it cannot vote")
    return trace


def let_it_vote(trace: Trace, journal: Journal) -> None:
    """A trace that decides is kept, so that the run can be repeated from its folder."""
    if first := journal.state.findings.first:
        journal.record(voted := vote(trace, journal.state, first.mismatch))
        if voted.against and trace.path:
            with suppress(OSError):
                shutil.copyfile(trace.path, journal.folder.trace_file)


def vote(trace: Trace, state: RunState, first: Mismatch) -> Voted:
    if not state.workload.is_deterministic and not any(each.differences for each in attributions_of(state).all):
        return Voted(abstained="no operator of the script was seen to give other results for equal inputs")
    if first.phase is Phase.INPUT:
        return Voted(abstained="an input is data, and not the result of a computation")
    recorded = {joined.rank: joined for joined in joined_events(Role.REFERENCE, trace.streams)}
    for joined in (joined for ranks in state.handshake.ranks.values() for joined in ranks.values()):
        if (theirs := recorded.get(joined.rank)) is None:
            return Voted(abstained=f"it has no rank {joined.rank}")
        # Only a pair's handshake has those two.
        if names := sorted((in_job(theirs, joined) | in_environment(theirs, joined)).keys() - {"ranks", "command"}):
            return Voted(abstained=f"it differs from the {joined.role} in {', '.join(names)}")
    if not have_equal_environments(state):
        return Voted(abstained="the sides' environments differ")

    probe = next((probe for probe in trace.streams[StreamId(0, first.rank)] if probe.key == first.key), None)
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
