"""Guards around your own training step, with a fault planted at step 30: `python examples/guarded_loop.py`."""

import torch
from torch import nn

from pairing.guarded import Guarded

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
guarded = Guarded(model, torch.optim.AdamW(model.parameters()), clip=1.0)
glitches = []


def loss_of(inputs):
    outputs = model(inputs) * (glitches.pop() if glitches else 1)
    return (outputs - inputs.sum(1, keepdim=True)).square().mean()


for step in range(1, 41):
    if step == 30:
        glitches.append(1e6)
    loss = guarded.step(loss_of, torch.randn(256, 16))

for alarm in guarded.alarms:
    print(f"step {alarm.step}: {alarm.guard}, {alarm.outcome}")
