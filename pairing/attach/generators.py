"""The states of the global random number generators that a script may draw from."""

import ctypes
import random
import sys
from array import array

import torch
from xxhash import xxh3_64_hexdigest

from pairing.probe.tensors import memory_of

# Python's and NumPy's are Mersenne Twisters: 624 words, then the position of the next.
_WORDS = 624
_FIRST_WORD_WHEN_SEEDED = 0x80000000


def generator_states() -> dict[str, str]:
    """Each as `SEED:STATE`, or empty if it has not been drawn from since it was seeded.

    Most scripts never seed a generator that they do not use, so it differs between any two runs, and harmlessly.
    """
    states = {"Python's generator": _python(), "NumPy's generator": _numpy()}
    states["torch's generator"] = _torch(torch.default_generator)
    for index, generator in enumerate(torch.cuda.default_generators):  # None until CUDA has started.
        offset = generator.get_offset()
        states[f"torch's generator on cuda:{index}"] = f"{generator.initial_seed()}:{offset}" if offset else ""
    return states


def _torch(generator: torch.Generator) -> str:
    state, unused = generator.get_state(), torch.Generator().manual_seed(generator.initial_seed()).get_state()
    return "" if state.equal(unused) else f"{generator.initial_seed()}:{xxh3_64_hexdigest(memory_of(state))}"


def _python() -> str:
    words = random.getstate()[1]
    is_unused = (words[0], words[_WORDS]) == (_FIRST_WORD_WHEN_SEEDED, _WORDS)
    return "" if is_unused else f":{hash(words):x}"


def _numpy() -> str:
    if not hasattr(module := sys.modules.get("numpy.random"), "get_bit_generator"):
        return ""
    generator = module.get_bit_generator()  # type: ignore[union-attr]
    if type(generator).__name__ != "MT19937":
        return f":{xxh3_64_hexdigest(repr(generator.state).encode())}"
    # `get_state` would take longer than most probes.
    words = array("I", ctypes.string_at(generator.ctypes.state_address, 4 * (_WORDS + 1)))
    seeded_by_the_system = (words[0], words[_WORDS]) == (_FIRST_WORD_WHEN_SEEDED, _WORDS - 1)
    seeded_by_a_number = (words[1], words[_WORDS]) == ((1812433253 * (words[0] ^ words[0] >> 30) + 1) % 2**32, _WORDS)
    return "" if seeded_by_the_system or seeded_by_a_number else f":{xxh3_64_hexdigest(words)}"
