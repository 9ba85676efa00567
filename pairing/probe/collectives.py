"""A group of ranks, and collectives among them whose bits do not depend on timing or topology."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pairing.hardware.gpus import is_gpu
from pairing.probe.tensors import memory_of
from pairing.probe.transfers import to_host

# torch 2.13 renames these, and warns at the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Group:
    """Collectives along dimension 0. None of them writes to its input, which a tap may still hold."""

    size: int = 1
    rank: int = 0
    processes: dist.ProcessGroup | None = None

    def all_gather(self, shard: Tensor) -> Tensor:
        if self.size == 1:
            return shard
        return self._collect(_all_gather, shard, len(shard) * self.size)

    def reduce_scatter(self, partial: Tensor) -> Tensor:
        """NCCL adds along a ring that follows the host's links. So GPUs only exchange parts, and add them by rank."""
        if self.size == 1:
            return partial
        if is_gpu(partial.device.type):
            parts = self._collect(dist.all_to_all_single, partial, len(partial))
            return parts.view(self.size, -1, *parts.shape[1:]).sum(0)
        return self._collect(_reduce_scatter, partial, len(partial) // self.size)

    def send_to_last(self, tensor: Tensor, source: int) -> None:
        """Fills the last rank's tensor from that of rank `source`."""
        if self.rank == source:
            dist.send(tensor, group=self.processes, group_dst=self.size - 1)
        elif self.rank == self.size - 1:
            dist.recv(tensor, group=self.processes, group_src=source)

    def check_a_known_sum(self, device: torch.device) -> None:
        """Some runtimes' collectives return their input, with no error."""
        shares = torch.full((self.size,), self.rank + 1.0).to(device)
        if self.all_gather(self.reduce_scatter(shares)).tolist() != [self.size * (self.size + 1) / 2] * self.size:
            raise RuntimeError(f"the collectives on {device} do not add up")

    def _collect(self, collective: Callable[..., object], source: Tensor, length: int) -> Tensor:
        staged = to_host(source)[0] if dist.get_backend(self.processes) == "gloo" else source
        result = staged.new_empty(length, *staged.shape[1:])
        collective(result, staged.contiguous(), group=self.processes)
        return result.to(source.device)

    def sum(self, value: Tensor) -> Tensor:
        """Adds up in rank order, so every rank gets the same bits."""
        return self.all_gather(value[None]).sum(0)

    def gather_integers(self, values: Sequence[int], device: torch.device) -> Tensor:
        """[ranks, values], on the CPU."""
        return self.all_gather(torch.tensor([values], dtype=torch.int32, device=device)).cpu()

    def gather_objects(self, value: _T, device: torch.device) -> list[_T]:
        """By rank. It takes two collectives, so it is for what is rare. torch's own would choose the device itself."""
        if self.size == 1:
            return [value]
        longest = int(self.gather_integers([len(mine := pickle.dumps(value))], device).max())
        padded = torch.frombuffer(bytearray(mine.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(memory_of(row)) for row in self.all_gather(padded[None].to(device)).cpu()]


ALONE = Group()
