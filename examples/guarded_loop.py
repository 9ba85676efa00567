"""Guards around your own training step: `python examples/guarded_loop.py`, or with `torchrun --nproc-per-node 2`.

A glitch that comes once stands for a faulty device in step 30. The batch of step 35 holds a NaN.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from pairing.guarded import Guarded

rank, num_ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
if num_ranks > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
guarded = Guarded(model, torch.optim.AdamW(model.parameters()), clip=1.0)
glitches = []


def loss_of(inputs):
    outputs = model(inputs) * (glitches.pop() if glitches else 1)
    return (outputs - inputs.sum(1, keepdim=True)).square().mean()


for step in range(1, 41):
    batch = torch.randn(256, 16)
    if (step, rank) == (30, num_ranks - 1):
        glitches.append(1e6)
    if (step, rank) == (35, 0):
        batch[3, 5] = torch.nan
    loss = guarded.step(loss_of, batch)

if rank == 0:
    for alarm in guarded.alarms:
        print(f"step {alarm.step}: {alarm.guard}, {alarm.outcome}")
if num_ranks > 1:
    dist.destroy_process_group()
