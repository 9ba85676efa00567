"""Whether all that fed a differing tensor is known to be equal. Until it is, the difference may be software or data."""

from pairing.compare.mismatch import Divergence
from pairing.probe.keys import Phase
from pairing.store.findings import MANTISSA_BITS
from pairing.store.handshake import in_environment
from pairing.store.state import RunState

_FEWEST_ROUNDED = 16


def have_equal_environments(state: RunState) -> bool:
    return not state.handshake.differences(in_environment).keys() - {"command"}


def have_equal_causes(state: RunState, divergence: Divergence) -> bool:
    return not unequal_causes(state, divergence) and have_equal_environments(state)


def may_be_rounding(state: RunState, divergence: Divergence) -> bool:
    """Many elements, each a little off: a script's first launch may have autotuned its way to another kernel."""
    difference = divergence.mismatch.difference
    if (
        state.workload.is_deterministic
        or not difference
        or difference.dtype not in MANTISSA_BITS
        or difference.severity is None
    ):
        return False
    is_widespread = difference.elements > max(_FEWEST_ROUNDED, difference.size // 100)
    is_small = difference.severity < 2 ** (-MANTISSA_BITS[difference.dtype] / 2)
    return is_widespread and is_small and not (difference.non_finite or difference.zeroed)


def unequal_causes(state: RunState, divergence: Divergence) -> list[str]:
    """In words, and apart from the environment."""
    mismatch, found = divergence.mismatch, list(dict.fromkeys(state.workload.unequal_causes(divergence)))
    if mismatch.phase is not Phase.INPUT or mismatch.only_on:
        return found
    if mismatch.is_received:
        return ["that came from another rank, which was not seen to differ", *found]
    return ["that is an input, so their data differ", *found]
