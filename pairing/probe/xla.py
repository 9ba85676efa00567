"""What probing needs from torch-xla."""

from functools import cache
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_builder, xla_op_registry


def cut() -> None:
    """Ends the graph here and runs it. Another cut can mean another fusion and other bits, so all must cut alike."""
    torch_xla.sync()


@cache
def _bitcast() -> Any:
    def build(operand: Any, to: str) -> Any:
        return operand.bitcast(to)

    return xla_op_registry.register("pairing_bitcast", build)


def words_of(tensor: Tensor) -> Tensor:
    """XLA has no lowering for `view(dtype)`. A 64-bit value becomes two words, the low one first."""
    integer = {1: xla_builder.Type.S8, 2: xla_builder.Type.S16}.get(tensor.element_size(), xla_builder.Type.S32)
    flat = tensor.reshape(-1)
    words: Tensor = flat.to(torch.int8) if tensor.dtype is torch.bool else _bitcast()(flat, to=integer)
    return words.reshape(-1)
