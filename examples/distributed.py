"""DDP on the CPU: `pairing check -- torchrun --nproc-per-node 2 --master-port {port} examples/distributed.py`."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(5):
    loss = nn.functional.cross_entropy(model(torch.randn(32, 16)), torch.randint(4, (32,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
