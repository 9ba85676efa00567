"""What probing needs from torch-xla."""

import math

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, Type, mkop, mkshape

from pairing.probe.lanes import KEYS, MULTIPLIERS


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
    positions = Op.iota(builder, mkshape(Type.S32, (length,)), 0) + number(1)
    first, second = (
        mix(words + positions * number(key)).reduce_all(number(0), Op.__add__).reshape((1,)) for key in KEYS
    )
    return Op.concat_in_dim([first, second], 0, builder)


_LANES = xla_op_registry.register("pairing_lanes", _build_lanes)


def lanes_of(tensor: Tensor) -> Tensor:
    """The operations of `lanes` as one node, built once for each shape.

    Traced one by one they cost many steps' time: `arange` is built on the host, and `view(dtype)` has no lowering.
    """
    integer = {1: Type.S8, 2: Type.S16}.get(tensor.element_size(), Type.S32)
    sums: Tensor = _LANES(tensor.to(torch.int8) if tensor.dtype is torch.bool else tensor, integer=integer)
    return sums
