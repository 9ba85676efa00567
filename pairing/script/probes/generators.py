"""The states of the global random number generators that a script may draw from."""

import ctypes
import random
import struct
import sys
import zlib
from array import array

import torch
from xxhash import xxh3_64_hexdigest

from pairing.compare.generator_states import NUMPY, PYTHON, TORCH
from pairing.hardware.gpus import gpu_kind, gpu_module
from pairing.probe.tensors import memory_of

# Python's and NumPy's are Mersenne Twisters: 624 words, then the position of the next.
_WORDS = 624
_FIRST_WORD_WHEN_SEEDED = 0x80000000
# torch's begins with its seed and its position. Its words follow, and then a cached normal.
_TORCH_HEADER = struct.Struct("Q8xQ")


def generator_states() -> dict[str, str]:
    """One that has not been drawn from since it was seeded has an empty state.

    Most scripts never seed a generator that they do not use, so it differs between any two runs, and harmlessly.
    """
    states = {TORCH: _torch(torch.default_generator), PYTHON: _python(), NUMPY: _numpy()}
    for index, generator in enumerate(gpu_module().default_generators):  # None until CUDA has started.
        offset = generator.get_offset()
        states[f"{TORCH} on {gpu_kind()}:{index}"] = f"{generator.initial_seed()}:+{offset}" if offset else ""
    return states


def _torch(generator: torch.Generator) -> str:
    state, unused = generator.get_state(), torch.Generator().manual_seed(generator.initial_seed()).get_state()
    if (memory := bytes(memory_of(state))) == bytes(memory_of(unused)):
        return ""
    seed, position = _TORCH_HEADER.unpack_from(memory)
    words, cached = memory[_TORCH_HEADER.size :][: 8 * _WORDS], memory[_TORCH_HEADER.size + 8 * _WORDS :]
    return f"{seed}:{xxh3_64_hexdigest(words)}+{position}/{zlib.crc32(cached):x}"


def _python() -> str:
    words = random.getstate()[1]
    is_unused = (words[0], words[_WORDS]) == (_FIRST_WORD_WHEN_SEEDED, _WORDS)
    return "" if is_unused else f":{hash(words[:_WORDS]) % 2**64:x}+{words[_WORDS]}"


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
    return "" if seeded_by_the_system or seeded_by_a_number else f":{xxh3_64_hexdigest(words[:_WORDS])}+{words[_WORDS]}"
