"""Trains for 6 steps, saving after the third. With an argument it resumes, perhaps without its momentum."""

import sys

import torch

torch.manual_seed(0)
model, data = (
    torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(inplace=True), torch.nn.Tanh()),
    torch.randn(6, 8, 4),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
if sys.argv[1:]:
    model.load_state_dict(torch.load("model.pt"))
    if sys.argv[1] == "whole":
        optimizer.load_state_dict(torch.load("optimizer.pt"))
for step in range(3 if sys.argv[1:] else 0, 6):
    optimizer.zero_grad()
    model(data[step]).square().sum().backward()
    optimizer.step()
    if step == 2:
        torch.save(model.state_dict(), "model.pt")
        torch.save(optimizer.state_dict(), "optimizer.pt")
