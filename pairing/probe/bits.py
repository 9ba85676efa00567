"""A tensor as its bits."""

import ctypes

import torch
from torch import Tensor

from pairing.probe.transfers import is_lazy

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the same bits, in which NaN equals the same NaN and 0.0 differs from -0.0."""
    return tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy. They last only as long as the tensor."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def replaceable(tensor: Tensor) -> Tensor:
    """On XLA, a view is traced differently from the tensor that would overwrite it. A copy is not."""
    return tensor.clone() if is_lazy(tensor) else tensor


def in_place_of(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` from the CPU, laid out as `tensor` is. Other strides could mean another kernel, and other bits."""
    return values.to(tensor.device) if is_lazy(tensor) else torch.empty_like(tensor).copy_(values)
