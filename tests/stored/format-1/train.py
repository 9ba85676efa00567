"""The script of the stored runs. With an argument, it leaves torch's generator unseeded for its inputs."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
if sys.argv[1:]:
    torch.seed()
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randint(4, (2, 2)).float()).sum().backward()
    optimizer.step()
