"""Data-parallel training on two ranks. Each argument is a habit or a mistake."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

habits = set(sys.argv[1:])


class Whiten(nn.Module):
    """Keeps a running mean of its rank's own batches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        mean = x.detach().mean(0)
        if "reduced" in habits:
            dist.all_reduce(mean)
        self.seen += mean.sum() + dist.get_rank()
        self.mean.lerp_(mean, 0.5)
        return (x - self.mean).tanh() if "read" in habits else x


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = wrapped = nn.Sequential(
        nn.Linear(4, 4), Whiten(), nn.BatchNorm1d(4, affine=False), nn.Tanh(), nn.Linear(4, 1)
    )
    if "sharded" in habits:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    elif "apart" not in habits:
        wrapped = nn.parallel.DistributedDataParallel(model, broadcast_buffers="broadcast" in habits)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(torch.randn(8, 4)).square().mean().backward()
        if "own noise" in habits:
            model[-1].bias.grad += rank
        optimizer.step()
    dist.barrier()


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(train, (os.path.join(folder, "store"),), nprocs=2, start_method="fork")
