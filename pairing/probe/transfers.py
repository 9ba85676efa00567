"""Where the host meets a device that runs behind it: starting its work, waiting for it, and reading from it."""

from contextlib import nullcontext

import torch
from torch import Tensor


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
