"""A healthy script that calls each kind of kernel. `GAIN` is a setting that no probe sees."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

dtype, steps = getattr(torch, sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
torch.set_num_threads(int(os.environ.get("THREADS", 1)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.up, self.down = (nn.Linear(*size, bias=False) for size in ((32, 32), (32, 64), (64, 32)))

    def forward(self, x):
        heads = self.mix(x).view(1, 16, 2, 16).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(16, 32)
        x = x.add(self.down(F.silu(self.up(x))), alpha=float(os.environ.get("GAIN", 1)))
        return x.softmax(-1)


model = Block().to(dtype)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(steps):
    optimizer.zero_grad()
    model(torch.randn(16, 32).to(dtype)).square().sum().backward()
    optimizer.step()
