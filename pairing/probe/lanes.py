"""The digest for accelerators, in plain tensor operations on 32-bit integers, which every device has.

Each of two lanes adds up mix(word + position × key), modulo 2³². `mix` is a bijection, so a change to one word
always changes both lanes. Any other change goes unseen with a chance of about 2⁻⁶⁴, if `mix` is taken as random.
"""

import torch
from torch import Tensor


def _signed(value: int) -> int:
    return value - (1 << 32) if value >> 31 else value


# Odd, so that multiplying by them loses nothing.
KEYS = _signed(0x9E3779B1), _signed(0x27D4EB2F)
MULTIPLIERS = _signed(0x85EBCA6B), _signed(0xC2B2AE35)


def words_of(tensor: Tensor) -> Tensor:
    """The bits as a flat run of integers of at most 32 bits, without a copy where the tensor is contiguous."""
    integer = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.reshape(-1).contiguous().view(integer) if tensor.numel() else tensor.new_empty(0, dtype=integer)


def lanes(words: Tensor) -> Tensor:
    """[2], int32"""
    words = words.int()
    positions = torch.arange(1, len(words) + 1, dtype=torch.int32, device=words.device)
    return torch.stack([_mix(words + positions * key).sum(dtype=torch.int32) for key in KEYS])


def _mix(x: Tensor) -> Tensor:
    x = _fold(x, 16) * MULTIPLIERS[0]
    x = _fold(x, 13) * MULTIPLIERS[1]
    return _fold(x, 16)


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^ (x >> shift), as unsigned."""
    return x ^ ((x >> shift) & ((1 << 32 - shift) - 1))
