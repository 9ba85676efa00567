"""What probing needs from torch-xla."""

import math

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, Type, mkop, mkshape

from pairing.probe.lanes import KEYS, MULTIPLIERS

# Adding a few parts element by element before the reduction makes XLA's CPU code several times faster.
_PARTS = 4


def cut() -> None:
    """Ends the graph here and runs it. Another cut can mean another fusion and other bits, so all must cut alike."""
    torch_xla.sync()


def _build_lanes(tensor: Op, integer: str) -> Op:
    bits = tensor.bitcast(integer)  # A 64-bit value becomes two words, the low one first.
    builder, length = tensor.builder(), math.prod(bits.shape().sizes)

    def number(value: int) -> Op:
        return Op.scalar(builder, value, dtype=Type.S32)

    def fold(x: Op, shift: int) -> Op:
        shifted = mkop("ShifRight", (x.op, number(shift).op))  # As torch-xla spells it. `>>` fails for that.
        return x ^ (shifted & number((1 << 32 - shift) - 1))

    def mix(x: Op) -> Op:
        return fold(fold(fold(x, 16) * number(MULTIPLIERS[0]), 13) * number(MULTIPLIERS[1]), 16)

    words = bits.reshape((length,)).cast(Type.S32)
    size = length // math.gcd(length, _PARTS)
    offsets = Op.iota(builder, mkshape(Type.S32, (size,)), 0)

    def part(start: int, key: int) -> Op:
        positions = offsets + number(start + 1)
        return mix(words.slice_in_dim(start_index=start, limit_index=start + size, dimno=0) + positions * number(key))

    def lane(key: int) -> Op:
        first, *others = (part(start, key) for start in (range(0, length, size) if length else [0]))
        return sum(others, first).reduce_all(number(0), Op.__add__).reshape((1,))

    return Op.concat_in_dim([lane(key) for key in KEYS], 0, builder)


_LANES = xla_op_registry.register("pairing_lanes", _build_lanes)


def lanes_of(tensor: Tensor) -> Tensor:
    """The operations of `lanes` as one node, built once for each shape.

    Traced one by one they cost many steps' time: `arange` is built on the host, and `view(dtype)` has no lowering.
    """
    integer = {1: Type.S8, 2: Type.S16}.get(tensor.element_size(), Type.S32)
    sums: Tensor = _LANES(tensor.to(torch.int8) if tensor.dtype is torch.bool else tensor, integer=integer)
    return sums
