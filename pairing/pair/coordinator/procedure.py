"""Attribution in a pair: when it is due, and then isolate, arbitrate, write the reproducer."""

from pairing.attribution.arbitration import arbitrate
from pairing.attribution.attributions import Attribution, Stage, attributions_of
from pairing.attribution.isolation import isolate
from pairing.attribution.progress import Nondeterministic, Obstacle, Progress, RanksGone, Steps, TesterId, both_sides
from pairing.attribution.reproducer import write_reproducer
from pairing.compare.mismatch import STAGE_CHECKSUM, Divergence, first_divergence
from pairing.compare.streams import COMPILED
from pairing.compare.trace import Trace
from pairing.pair.coordinator.trace_vote import let_it_vote
from pairing.pair.verdict.equal_causes import have_equal_environments
from pairing.pair.verdict.evidence import erred_again, side_at_fault
from pairing.probe.keys import Phase, Role
from pairing.store.diagnoses import Covered
from pairing.store.folder import Journal
from pairing.store.state import RunState


def attribution_due(state: RunState, step: int | None) -> Attribution | None:
    """Once for each device. `step` is one that has just differed, and whose weights the ranks still have."""
    findings, kinds = state.findings, {joined.device.kind for pair in state.handshake.rank_pairs() for joined in pair}
    # On XLA an operator only adds a node to a graph, so there is no kernel to isolate.
    if not (findings.first and state.job.max_replays and have_equal_environments(state)) or "xla" in kinds:
        return None
    examined = {rank for each in attributions_of(state).all if each.stage is not Stage.CUT_OFF for rank in each.ranks}
    candidates: list[Divergence | None] = [findings.first]
    if state.workload.replays_in_place and not findings.drifted_apart:
        later = [*(each for each in findings.recent if each.phase is Phase.UPDATE), *findings.in_step(step)]
        # Outside lock-step, only the first of a step is an error of its own.
        candidates += [
            first_divergence(each for each in later if each.rank not in examined or not findings.isolates_errors)
        ]
        candidates += [first_divergence(findings.in_step(step))]
    for divergence in filter(None, candidates):
        if not examined.issuperset(divergence.ranks) and _can_be_computed_again(state, divergence, step):
            mismatch, ranks = divergence.mismatch, divergence.ranks
            sources = {rank for role in Role for rank in state.workload.sources_of(role, mismatch, ranks)}
            ordered = (*ranks, *sorted(sources.difference(ranks)))
            return Attribution(number=len(attributions_of(state).all) + 1, mismatch=mismatch, ranks=ordered)
    return None


def _can_be_computed_again(state: RunState, divergence: Divergence, step: int | None) -> bool:
    mismatch = divergence.mismatch
    is_computed = mismatch.site != STAGE_CHECKSUM and mismatch.phase is not Phase.INPUT
    return is_computed and state.workload.can_compute_again(mismatch, step)


def attribute(progress: Progress[Attribution], journal: Journal, trace: Trace | None) -> Steps[None]:
    state, relaunches = journal.state, not journal.state.workload.replays_in_place
    progress.start_the_clock()
    try:
        case = yield from isolate(progress, state.num_ranks, relaunches=relaunches)
        if case and (operator := progress.found.operator):
            progress.store(stage=Stage.ARBITRATING)
            held = {joined.device.id for pair in state.handshake.rank_pairs() for joined in pair}
            yield from arbitrate(progress, case, _devices_for(state, operator.rank), held)
            if trace and relaunches:
                let_it_vote(trace, journal)
            if (role := side_at_fault(state)) and erred_again(state, progress.found, role):
                progress.store(stage=Stage.REPRODUCING)
                is_first = not any(each.reproducer for each in attributions_of(state).all)
                folder = journal.folder.path / ("reproducer" if is_first else f"reproducer-{progress.found.number}")
                yield from write_reproducer(
                    progress, TesterId(role, operator.rank), TesterId(role.peer, operator.rank), folder
                )
        elif (covered := state.last(Covered)) and COMPILED in covered.notes and not progress.found.obstacle:
            progress.store(
                obstacle="its compiled code was run again eagerly, so no kernel that the compiler made was tried"
            )
    except Obstacle as obstacle:
        # Until an operator is isolated, one that may race is merely somewhere in the block.
        is_software = (
            bool(progress.found.operator) if isinstance(obstacle, Nondeterministic) else obstacle.points_to_software
        )
        progress.store(stage=Stage.DONE, obstacle=obstacle.why, points_to_software=is_software)
    except RanksGone as gone:
        progress.store(stage=Stage.DONE, obstacle=str(gone))
    else:
        progress.store(stage=Stage.DONE)


def _devices_for(state: RunState, number: int) -> list[TesterId]:
    """That rank's on both sides, and then one rank for each other GPU of the same model on their hosts."""
    taken, found = {ranks[number].device.id for ranks in state.handshake.ranks.values()}, both_sides(number)
    for role, ranks in state.handshake.ranks.items():
        for joined in ranks.values():
            is_alike = (joined.host, joined.device.name) == (ranks[number].host, ranks[number].device.name)
            if is_alike and joined.device.id not in taken:
                taken.add(joined.device.id)
                found.append(TesterId(role, joined.rank))
    return found
