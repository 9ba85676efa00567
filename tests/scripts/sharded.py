"""FSDP2 with DataLoader workers, under multiprocessing.spawn. Rank 1 slips in step 2 of the second run."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class Slip(nn.Module):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x + ((os.environ["PAIRING_RUN"], dist.get_rank(), self.calls) == ("2", 1, 2))


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), Slip(), nn.Linear(6, 2))
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    transform = nn.Tanh()
    loader = torch.utils.data.DataLoader(
        torch.randn(40, 4),
        4,
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda rows: transform(torch.stack(rows)),
    )
    for batch in loader:
        model(batch).square().sum().backward()
        optimizer.step()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (f"{sys.argv[1]}/store",), nprocs=2)
