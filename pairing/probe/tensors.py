"""A tensor as its bits, and how it moves between the host and a device that runs behind it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps our own operations out of autograd, out of the operator log, and out of the user's modes and subclasses."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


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


def is_lazy(tensor: Tensor) -> bool:
    """An XLA tensor is a node of a graph until that is cut. It has no memory to share."""
    return tensor.device.type == "xla"


def start_work(device: torch.device) -> None:
    """On XLA this cuts the graph, without waiting for it. Other devices start on their own."""
    if device.type == "xla":
        from pairing.probe import xla

        xla.cut()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From memory that is not pinned, a copy to a GPU may wait for it."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device, with one wait for all that it has been given."""
    if not tensors:
        return []
    start_work(device := tensors[0].device)
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return copies


def keep(tensor: Tensor, *, copy: bool) -> Tensor:
    """A tensor whose digest has been read, for another thread to fetch later with `fetched`."""
    if is_lazy(tensor):  # Lazy tensors are not safe to read from a second thread.
        return tensor.cpu()
    if copy and (tensor := tensor.clone()).is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def fetched(tensor: Tensor) -> Tensor:
    """On the CPU, and contiguous. A GPU's own stream may be stuck in a collective, so this takes another."""
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)) if tensor.is_cuda else nullcontext():
        return tensor.cpu().contiguous()
