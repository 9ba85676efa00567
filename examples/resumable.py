"""A DDP job that saves every 10 steps. Start it with torchrun. To resume, give it one of its checkpoints."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
optimizer, start = torch.optim.AdamW(model.parameters(), lr=0.01), 0
if sys.argv[1:]:
    saved = torch.load(sys.argv[1])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
# With this, DDP never rebuilds its buckets, and so a resumed job sums its gradients in the same order.
parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

for step in range(start + 1, 21):
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
    optimizer.zero_grad()
    (parallel(inputs) - inputs.mean(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if step % 10 == 0 and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"step-{step}.pt")
dist.destroy_process_group()
