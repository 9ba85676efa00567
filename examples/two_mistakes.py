"""A loop with two common mistakes: `pairing check -- python examples/two_mistakes.py` finds both."""

import random

import torch
from torch import nn

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
torch.manual_seed(0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(5):
    inputs = torch.randn(32, 16) * random.uniform(0.9, 1.1)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
