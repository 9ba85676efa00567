"""Attribution from its start to its end: when it is due, and then isolate, arbitrate, write the reproducer."""

from pairing.attribution.arbitration import arbitrate
from pairing.attribution.isolation import isolate
from pairing.attribution.progress import Nondeterministic, Obstacle, Progress, Rank, RanksGone, Steps
from pairing.attribution.reproducer import write_reproducer
from pairing.attribution.trace_vote import let_it_vote
from pairing.compare.mismatch import STAGE_CHECKSUM, Divergence, first_divergence
from pairing.compare.trace import Trace
from pairing.probe.keys import Phase, Role
from pairing.store.attribution import Attribution, Stage
from pairing.store.state import RunState
from pairing.verdict.causes import have_equal_environments
from pairing.verdict.evidence import erred_again, side_at_fault
from pairing.verdict.sources import sources_of_mismatch

_OF_THE_STATE = (Phase.INIT, Phase.UPDATE)


def attribution_due(state: RunState, step: int | None) -> Attribution | None:
    """Once for each device. `step` is one that has just differed, and whose weights the ranks still have."""
    findings, kinds = state.findings, {joined.device.kind for pair in state.handshake.rank_pairs() for joined in pair}
    # On XLA an operator only adds a node to a graph, so there is no kernel to isolate.
    if not (findings.first and state.job.max_replays and have_equal_environments(state)) or "xla" in kinds:
        return None
    examined = {rank for each in findings.attributions if each.stage is not Stage.CUT_OFF for rank in each.ranks}
    candidates: list[Divergence | None] = [findings.first]
    if not (state.is_script or findings.drifted_apart):
        later = [*(each for each in findings.recent if each.phase is Phase.UPDATE), *findings.in_step(step)]
        # Outside lock-step, only the first of a step is an error of its own.
        candidates += [
            first_divergence(each for each in later if each.rank not in examined or not findings.isolates_errors)
        ]
        candidates += [first_divergence(findings.in_step(step))]
    for divergence in filter(None, candidates):
        if not examined.issuperset(divergence.ranks) and _can_be_computed_again(state, divergence, step):
            mismatch, ranks = divergence.mismatch, divergence.ranks
            sources = {rank for role in Role for rank in sources_of_mismatch(state, role, mismatch, ranks)}
            ordered = (*ranks, *sorted(sources.difference(ranks)))
            return Attribution(number=len(findings.attributions) + 1, mismatch=mismatch, ranks=ordered)
    return None


def _can_be_computed_again(state: RunState, divergence: Divergence, step: int | None) -> bool:
    mismatch = divergence.mismatch
    if mismatch.site == STAGE_CHECKSUM or mismatch.phase is Phase.INPUT:
        return False
    if state.is_script:
        return mismatch.phase is not Phase.INIT
    return not mismatch.desynchronized and (mismatch.phase in _OF_THE_STATE or mismatch.step == step)


def attribute(progress: Progress, trace: Trace | None) -> Steps[None]:
    progress.start_the_clock()
    try:
        if (inputs := (yield from isolate(progress))) and (operator := progress.found.operator):
            progress.store(stage=Stage.ARBITRATING)
            yield from arbitrate(progress, operator.rank, inputs)
            if trace and progress.state.is_script:
                let_it_vote(trace, progress.journal)
            if (role := side_at_fault(progress.state)) and erred_again(progress.state, progress.found, role):
                progress.store(stage=Stage.REPRODUCING)
                yield from write_reproducer(progress, Rank(role, operator.rank))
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
