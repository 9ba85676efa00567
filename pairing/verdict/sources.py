"""Which ranks an error may have come from, given where it first showed and the collectives before that."""

from collections.abc import Collection

from pairing.compare.mismatch import STAGE_CHECKSUM, Mismatch
from pairing.probe.keys import Phase, Role, kind_of
from pairing.store.events import Corrupted
from pairing.store.state import RunState

# With sequence parallelism these are a rank's share of a reduce-scatter. The other sites follow an all-gather,
# which hands every rank the same values, so another rank's error would show on all of them.
_SCATTERED = {Phase.FORWARD: ("block", "loss"), Phase.BACKWARD: ("block", "embed")}


def sources_of_mismatch(state: RunState, role: Role, mismatch: Mismatch, ranks: Collection[int]) -> set[int]:
    """The ranks whose error could first show at this probe, on just these ranks.

    A sum over ranks carries one rank's error into another's share.
    """
    rank, tp = min(ranks), state.job.tp
    if state.is_script:
        provenance = state.findings.provenance.get((role, rank))
        is_local = mismatch.phase is not Phase.REDUCED and not (provenance and provenance.follows_collective)
        return {rank} if is_local and len(ranks) == 1 else set(range(state.num_ranks))

    if mismatch.phase is Phase.REDUCED:
        group = _owners(state, mismatch.site, rank)
    elif len(ranks) > 1 or kind_of(mismatch.site) in _SCATTERED.get(mismatch.phase, ()):
        group = set(range(rank - rank % tp, rank - rank % tp + tp))
    else:
        group = {rank}
    # An update takes the gradient's norm from every rank, and a checksum stands for a whole stage.
    is_shared_by_all = mismatch.site == STAGE_CHECKSUM or (mismatch.phase is Phase.UPDATE and len(ranks) > 1)
    return group if group.issuperset(ranks) and not is_shared_by_all else set(range(state.num_ranks))


def sources_of_corruption(state: RunState, found: Corrupted) -> set[int]:
    """A working weight came through an all-gather, and no digest was taken of it since."""
    return _owners(state, found.site, found.rank) if found.part == "working weight" else {found.rank}


def _owners(state: RunState, parameter: str, rank: int) -> set[int]:
    """The ranks among which ZeRO-1 shares out this rank's part of a parameter."""
    stride = 1 if kind_of(parameter) == "norm" else state.job.tp
    return set(range(rank % stride, state.num_ranks, stride))
