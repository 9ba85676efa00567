"""Whether all that fed a differing tensor is known to be equal. Until it is, the difference may be software or data."""

from collections.abc import Iterator, Sequence

from pairing.compare.generators import describe_difference
from pairing.compare.mismatch import Divergence
from pairing.compare.streams import INNER_INPUTS, MODULE, SCRIPT
from pairing.probe.keys import Phase, Role
from pairing.store.events import RunKind
from pairing.store.findings import MANTISSA_BITS
from pairing.store.handshake import Differences, differing_where_known, in_environment
from pairing.store.state import RunState

_FEWEST_ROUNDED = 16
_FOLLOWS_FROM = {"OMP_NUM_THREADS": "threads", "MKL_NUM_THREADS": "threads", "ATEN_CPU_CAPABILITY": "CPU capability"}


def environment_differences(state: RunState) -> Differences:
    """Those that `--vary` does not excuse."""
    found = state.handshake.differences(in_environment)
    excused = {*state.started.vary, *(_FOLLOWS_FROM.get(name) for name in state.started.vary)}
    if state.kind is RunKind.VERIFY:  # Trying new code against an old trace is what it is for.
        excused |= {name for name in found if name == SCRIPT or name.startswith(MODULE)}
    return {name: values for name, values in found.items() if name not in excused}


def have_equal_environments(state: RunState) -> bool:
    return not environment_differences(state).keys() - {"command"}


def have_equal_causes(state: RunState, divergence: Divergence) -> bool:
    return not unequal_causes(state, divergence) and have_equal_environments(state)


def may_be_rounding(state: RunState, divergence: Divergence) -> bool:
    """Many elements, each a little off: a script's first launch may have autotuned its way to another kernel."""
    difference = divergence.mismatch.difference
    if not (state.is_script and difference and difference.dtype in MANTISSA_BITS) or difference.severity is None:
        return False
    is_widespread = difference.elements > max(_FEWEST_ROUNDED, difference.size // 100)
    is_small = difference.severity < 2 ** (-MANTISSA_BITS[difference.dtype] / 2)
    return is_widespread and is_small and not (difference.non_finite or difference.zeroed)


def unequal_causes(state: RunState, divergence: Divergence) -> list[str]:
    """In words, and apart from the environment."""
    return list(dict.fromkeys([*_by_phase(state, divergence), *_by_provenance(state, divergence)]))


def _by_phase(state: RunState, divergence: Divergence) -> Iterator[str]:
    if divergence.mismatch.phase is Phase.INPUT and not divergence.mismatch.only_on:
        is_sent = divergence.mismatch.is_received
        yield (
            "that came from another rank, which was not seen to differ"
            if is_sent
            else "that is an input, so their data differ"
        )
    elif divergence.mismatch.phase is Phase.INIT and state.is_script:
        yield "the script starts from other weights"


def doubt_about_operators(state: RunState, divergence: Divergence) -> str | None:
    """Unseen is not equal: a script may branch on the clock or a private generator, and do so only once."""
    if not state.is_script or state.started.trusts_replay_alone:
        return None
    ranks = _ranks_that_fed(state, divergence)
    known = [
        [each.operators for role in Role if (each := state.findings.provenance.get((role, rank)))] for rank in ranks
    ]
    if any(all(digests) and len(set(digests)) > 1 for digests in known):
        return "the two first launches computed it with other operators or arguments"
    is_seen = all(len(digests) == len(Role) and all(digests) for digests in known)
    if is_seen and not any(each.has_unseen_kernel for each in state.findings.attributions):
        return None
    return "the two first launches are not known to have run the same operators"


def _ranks_that_fed(state: RunState, divergence: Divergence) -> Sequence[int]:
    """A collective can carry in what another rank's software did, and then that rank's causes count too."""
    own = [state.findings.provenance.get((Role.SUSPECT, rank)) for rank in divergence.ranks]
    is_local = not divergence.mismatch.is_received and all(each and not each.follows_collective for each in own)
    return divergence.ranks if is_local else range(state.num_ranks)


def _by_provenance(state: RunState, divergence: Divergence) -> Iterator[str]:
    for rank in _ranks_that_fed(state, divergence):
        ours, theirs = (state.findings.provenance.get((role, rank)) for role in Role)
        if not (ours and theirs):
            continue
        for name, states in differing_where_known(ours.generators, theirs.generators).items():
            yield f"the state of {name} differs ({describe_difference(*states, *Role)})"
        operands = differing_where_known(ours.operands, theirs.operands)
        if divergence.mismatch.desynchronized:  # Those are how a wrong value inside a module shows as a shape.
            operands.pop(INNER_INPUTS, None)
        if operands:
            yield f"they also differ in {', '.join(operands)}"
        if ours.has_unseen_operands or theirs.has_unseen_operands:
            yield "labels and other data first show there, and were not compared"
