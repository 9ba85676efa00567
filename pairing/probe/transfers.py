"""Moves tensors between the host and a device that runs behind it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.probe.tensors import flattened, is_lazy

BLOCK_BYTES = 1 << 20


def start_work(device: torch.device) -> None:
    """On XLA this cuts the graph, without waiting for it. Other devices start on their own."""
    if device.type == "xla":
        from pairing.probe import xla

        xla.cut()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From memory that is not pinned, a copy to a GPU may wait for it."""
    return (tensor.pin_memory() if is_gpu(device.type) else tensor).to(device, non_blocking=True)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device, with one wait for all that it has been given."""
    if not tensors:
        return []
    start_work(device := tensors[0].device)
    copies = [tensor.to("cpu", non_blocking=is_gpu(device.type)) for tensor in tensors]
    if is_gpu(device.type):
        gpu_module().current_stream(device).synchronize()
    return copies


def split_in_blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Flat views of a contiguous tensor. An XLA tensor has no views to give, and is copied to the host."""
    return torch.split(flattened(tensor.cpu() if is_lazy(tensor) else tensor), BLOCK_BYTES // tensor.element_size())


def blocks_of(tensor: Tensor) -> Iterator[Tensor]:
    """On the host, which holds one at a time."""
    return map(Tensor.cpu, split_in_blocks(tensor))


class Kept:
    """A tensor whose digest has been read, for another thread to read later. With `copy`, the original may change."""

    __slots__ = "_copied", "device", "tensor"

    def __init__(self, tensor: Tensor, copy: bool = False) -> None:
        self.device, self._copied = tensor.device, None
        if copy:
            tensor = tensor.cpu() if is_lazy(tensor) else tensor.detach().clone(memory_format=torch.contiguous_format)
            if is_gpu(self.device.type):
                self._copied = gpu_module().current_stream(self.device).record_event()
        self.tensor = tensor

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A GPU's own stream may be stuck in a collective, so this takes another."""
        if not is_gpu(self.device.type):
            yield
            return
        # A new thread is on GPU 0, and would open a context there as it went back to that GPU's stream.
        gpu_module().set_device(self.device)
        with gpu_module().stream(stream := _reading_stream(self.device)):
            if self._copied:
                stream.wait_event(self._copied)
            yield


@cache
def _reading_stream(device: torch.device) -> Any:
    return gpu_module().Stream(device)
