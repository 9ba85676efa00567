"""The digest for accelerators, in plain tensor operations on 32-bit integers, which every device has.

Each of two lanes adds up mix(word + position × key), modulo 2³². `mix` is a bijection, so a change to one word
always changes both lanes. Any other change goes unseen with a chance of about 2⁻⁶⁴, if `mix` is taken as random.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairing.probe.tensors import flattened


def _signed(value: int) -> int:
    return value - (1 << 32) if value >> 31 else value


# Odd, so that multiplying by them loses nothing.
KEYS = _signed(0x9E3779B1), _signed(0x27D4EB2F)
MULTIPLIERS = _signed(0x85EBCA6B), _signed(0xC2B2AE35)
# Taken at a time, so that the temporaries stay in a CPU's cache, or small on a GPU.
_WORDS_ON_A_CPU, _WORDS_ON_A_GPU = 1 << 16, 1 << 24


def words_of(tensor: Tensor) -> Tensor:
    """The bits as a flat run of integers of at most 32 bits, without a copy where the tensor is contiguous."""
    integer = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return flattened(tensor).view(integer) if tensor.numel() else tensor.new_empty(0, dtype=integer)


def lanes_of_rows(rows: Sequence[Tensor], start: int = 0) -> Tensor:
    """[rows, 2], int32. The rows are of one length and type. The lanes of parts, each from its `start`, add up."""
    words = torch.stack(list(rows)) if rows[1:] else rows[0][None]
    sums = torch.zeros(len(rows), 2, dtype=torch.int32, device=words.device)
    for part in words.split(max((_WORDS_ON_A_CPU if words.is_cpu else _WORDS_ON_A_GPU) // len(rows), 1), dim=1):
        positions = torch.arange(part.shape[1], dtype=torch.int32, device=words.device) + _signed((start + 1) % 2**32)
        sums += torch.stack([_mix(part.int().add(positions, alpha=key)).sum(1, dtype=torch.int32) for key in KEYS], 1)
        start += part.shape[1]
    return sums


def _mix(x: Tensor) -> Tensor:
    """In place."""
    _fold(x, 16).mul_(MULTIPLIERS[0])
    _fold(x, 13).mul_(MULTIPLIERS[1])
    return _fold(x, 16)


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^= x >> shift, as unsigned."""
    return x.bitwise_xor_((x >> shift).bitwise_and_((1 << 32 - shift) - 1))
