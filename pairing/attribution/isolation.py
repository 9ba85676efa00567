"""From a probe that differed to the operator whose inputs are equal on both sides, and whose outputs are not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product, zip_longest

from pairing.attribution.attributions import Attribution, IsolatedOperator
from pairing.attribution.progress import CLEAN_TRIES, Obstacle, Progress, Steps, TesterId, ask, ask_one, both_sides
from pairing.attribution.requests import (
    BlockInputs,
    Capture,
    Captured,
    Loaded,
    OperatorCase,
    Repeat,
    Repeated,
    Results,
    SendBlock,
    SendOperator,
)
from pairing.operators.blocks import MAX_KEPT_BYTES, Block
from pairing.operators.logged import Kind, Operator, Origin, allocates, is_collective, origins, unequal_results
from pairing.probe.keys import Role

_FIRST_ROUND, _LONGEST_ROUND = 8, 500
_UNSEEN = "no operator of torch's wrote the tensor that differs; a kernel outside it did, as Triton's do"


def isolate(progress: Progress[Attribution], num_ranks: int, *, relaunches: bool) -> Steps[OperatorCase | None]:
    """None if the sides never differ again. A workload that `relaunches` to be logged does so apart from the budget."""
    chunk, num_chunks = 0, 1
    while chunk < num_chunks and (not chunk or progress.seconds_left):
        captured = yield from _capture(progress.found, chunk, num_ranks)
        if relaunches:
            progress.start_the_clock()
            blocks = (each.block for each in captured.values() if each.block)
            if any(operator.kind is Kind.UNSEEN for block in blocks for operator in block.operators):
                progress.store(has_unseen_kernel=True)
        num_chunks = max(each.num_chunks for each in captured.values())
        seen = {rank: list(_origins(captured, rank)) for rank in progress.found.ranks}
        for rank, positions in islice(_arithmetic_differences(captured, seen), 1):
            block = captured[TesterId(Role.REFERENCE, rank)].block
            assert block
            _name(progress, block.operators[positions[Role.REFERENCE]], rank)
            holder = _holder(progress, captured, rank)
            return (yield from ask_one(holder, SendOperator(position=positions[holder.role]), OperatorCase))
        _explain_another_difference(progress, captured, seen)
        chunk += 1
        if inputs := (yield from _repeat_blocks(progress, captured, CLEAN_TRIES * chunk // num_chunks)):
            return inputs
    return None


def _capture(found: Attribution, chunk: int, num_ranks: int) -> Steps[dict[TesterId, Captured]]:
    ranks = (TesterId(*each) for each in product(Role, range(num_ranks)))
    requests = {
        each: Capture(mismatch=found.mismatch, chunk=chunk, is_wanted=each.number in found.ranks) for each in ranks
    }
    return (yield from ask(requests, Captured))


def _origins(captured: Mapping[TesterId, Captured], rank: int) -> Iterable[Origin]:
    """Where the sides differed while their operators were logged."""
    ours, theirs = (captured[each].block for each in both_sides(rank))
    if not (ours and theirs) or ours.target.digest == theirs.target.digest:
        return ()
    return origins(ours.operators, theirs.operators, ours.target)


def _arithmetic_differences(
    captured: Mapping[TesterId, Captured], seen: Mapping[int, list[Origin]]
) -> Iterator[tuple[int, dict[Role, int]]]:
    """Each as a rank, and the operator's position in either side's block. Those that led to the probe come first."""
    for rank, listed in seen.items():
        yield from ((rank, dict.fromkeys(Role, origin.position)) for origin in listed if origin.is_arithmetic)
    for rank in seen:
        ours, theirs = (captured[each].block for each in both_sides(rank))
        if ours and theirs:
            for positions in unequal_results(ours.operators, theirs.operators):
                yield rank, dict(zip(Role, positions, strict=True))


def _explain_another_difference(
    progress: Progress[Attribution], captured: Mapping[TesterId, Captured], seen: Mapping[int, list[Origin]]
) -> None:
    """If each side gave its first result again, that is the cause. Otherwise it may follow from an earlier error."""
    mismatch = progress.found.mismatch
    ours, theirs = (captured[each] for each in both_sides(mismatch.rank))
    if not (ours.block and theirs.block) or ours.digest == theirs.digest:
        return
    listed = [origin for each in seen.values() for origin in each]
    origin = min(listed, key=_may_be_another_ranks, default=None)
    obstacle = _obstacle_at(origin) if origin else Obstacle(_UNSEEN)
    has_recurred = (ours.digest, theirs.digest) == (mismatch.reference_digest, mismatch.suspect_digest)
    # A rank may have spoilt only the share that it sent away. Repeating its block will show that.
    if has_recurred and not (origin and _may_be_another_ranks(origin) and len(seen) > 1):
        raise obstacle
    if has_recurred or (origin and origin.is_unseen):
        progress.store(obstacle=obstacle.why)


def _may_be_another_ranks(origin: Origin) -> bool:
    return is_collective(origin.operator.name) or (origin.is_same_call and not origin.inputs_equal)


def _obstacle_at(origin: Origin) -> Obstacle:
    operator, other = origin.operator, origin.other
    where = f"{operator.name} at {operator.source}" if operator.source else operator.name
    if origin.is_unseen:
        return Obstacle(_UNSEEN)
    if not origin.is_same_call:
        return Obstacle(f"the reference calls {where} where the suspect calls {other.name}", points_to_software=True)
    if not origin.inputs_equal:
        return Obstacle(f"the inputs of {where} already differ")
    if unequal := origin.unequal_arguments():
        return Obstacle(f"the sides' calls of {where} differ in {', '.join(unequal)}", points_to_software=True)
    if allocates(operator.name):
        return Obstacle(f"the difference begins in memory from {where}, which no operator of torch's wrote")
    return Obstacle(f"the difference begins at {where}, which cannot be run alone")


def _holder(progress: Progress[Attribution], captured: Mapping[TesterId, Captured], rank: int) -> TesterId:
    """A side that has kept its block's inputs. One that repeated its first result has the very inputs of that."""
    mismatch, sides = progress.found.mismatch, both_sides(rank)
    firsts = dict(zip(sides, (mismatch.reference_digest, mismatch.suspect_digest), strict=True))
    if holders := [each for each in sides if captured[each].has_inputs]:
        return max(holders, key=lambda each: captured[each].digest == firsts[each])
    size = max((block.nbytes for each in sides if (block := captured[each].block)), default=0)
    if size > MAX_KEPT_BYTES:
        raise Obstacle(f"its block's inputs take {size >> 20:,} MiB, over the cap of {MAX_KEPT_BYTES >> 20:,} MiB")
    raise Obstacle("its block's inputs could not be kept, since two logged runs made different calls")


def _repeat_blocks(
    progress: Progress[Attribution], captured: Mapping[TesterId, Captured], limit: int
) -> Steps[OperatorCase | None]:
    """Both sides run one side's block, on that side's inputs, until any two runs differ."""
    blocks = yield from _share_blocks(progress, captured)
    testers = [each for rank in blocks for each in both_sides(rank)]
    if not (varied := (yield from first_to_vary(progress, blocks, testers, limit))):
        return None
    rank, position = varied
    _name(progress, blocks[rank].operators[position], rank)
    return (yield from ask_one(TesterId(Role.REFERENCE, rank), SendOperator(position=position), OperatorCase))


def first_to_vary(
    progress: Progress[Attribution], blocks: Mapping[int, Block], testers: list[TesterId], limit: int, **how: bool
) -> Steps[tuple[int, int] | None]:
    """Each tester holds its rank's block, and repeats it. Gives the rank and the position of an operator."""
    seen: dict[tuple[int, int], set[tuple[int, ...]]] = defaultdict(set)
    """By rank and number of threads, since that may change the rounding."""
    runs = _FIRST_ROUND
    while (done := progress.found.block_tries) < limit and (progress.seconds_left or not seen):
        request = Repeat(runs=min(runs, limit - done), seconds=progress.round_seconds()).model_copy(update=how)
        answers = yield from ask(dict.fromkeys(testers, request), Repeated)
        progress.count(block_tries=done + min(_num_runs(answer.results) for answer in answers.values()))
        runs = min(4 * runs, _LONGEST_ROUND)
        for rank, answer in answers.items():
            for results in answer.results:
                seen[rank.number, results.threads] |= {digests for digests, _ in results.counts}
        for (number, _), distinct in sorted(seen.items()):
            if len(distinct) > 1:
                return number, _first_to_differ(blocks[number], distinct)
    return None


def _share_blocks(progress: Progress[Attribution], captured: Mapping[TesterId, Captured]) -> Steps[dict[int, Block]]:
    blocks = {}
    for rank in progress.found.ranks:
        if any(block.computing for each in both_sides(rank) if (block := captured[each].block)):
            holder = _holder(progress, captured, rank)
            inputs = yield from ask_one(holder, SendBlock(), BlockInputs)
            yield from ask_one(TesterId(holder.role.peer, rank), inputs, Loaded)
            blocks[rank] = inputs.block
    if not (blocks := {rank: block for rank, block in blocks.items() if block.computing}):
        was_reached = any(each.block for each in captured.values())
        raise Obstacle(_UNSEEN if was_reached else "no logged run came to that probe")
    return blocks


def _first_to_differ(block: Block, results: set[tuple[int, ...]]) -> int:
    by_operator = zip(block.computing, zip_longest(*results), strict=False)
    return next(position for position, digests in by_operator if len(set(digests)) > 1)


def _num_runs(results: list[Results]) -> int:
    return sum(count for each in results if each.threads == 1 for _, count in each.counts)


def _name(progress: Progress[Attribution], operator: Operator, rank: int) -> None:
    isolated = IsolatedOperator.of(operator.name, operator.source, rank, operator.inputs, operator.outputs)
    progress.store(operator=isolated, obstacle="")
