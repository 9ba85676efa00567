"""Small training scripts. `train_net` has harmless changes to choose from, and draws no random number."""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

HARMLESS = [
    "parameter order",
    "evaluation",
    "evaluation inside",
    "last evaluation",
    "recomputation",
    "reentrant recomputation",
]
_GENERATOR = torch.Generator().manual_seed(0)
_BLOCKS = [nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Tanh()) for _ in range(2)]
_DATA = torch.randn(6, 8, 4, generator=_GENERATOR)
for _weight in (weight for block in _BLOCKS for weight in block.parameters()):
    nn.init.uniform_(_weight, -0.5, 1, generator=_GENERATOR)


class Net(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self._changes, self.monitor = changes, nn.Sigmoid()
        named = list(zip(("first", "second"), copy.deepcopy(_BLOCKS), strict=True))
        for name, block in reversed(named) if "parameter order" in changes else named:
            self.add_module(name, block)

    def forward(self, x):
        x = self.first(x)
        if "evaluation inside" in self._changes and torch.is_grad_enabled():
            with torch.no_grad():
                self.monitor(x * 2)
        if "extra call" in self._changes:
            self.second(x * 2)
        if torch.is_grad_enabled() and any("recomputation" in change for change in self._changes):
            return checkpoint(
                self.second, x, use_reentrant="reentrant recomputation" in self._changes, preserve_rng_state=False
            )
        return self.second(x)


def train_net(*changes, steps=4, rows=1):
    model = Net(changes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    evaluate = torch.no_grad()(lambda: model(_DATA[-1].repeat(rows, 1)))
    for step in range(steps):
        if "evaluation" in changes and step < 3:
            evaluate()
        optimizer.zero_grad()
        model(
            _DATA[step, : 7 if "short batch" in changes and step == 1 else 8].repeat(rows, 1)
        ).square().mean().backward()
        optimizer.step()
    if "last evaluation" in changes:
        evaluate()


def written_script(folder, before="", each_step="", after="", steps=4):
    """The command of a script with these lines around its loop, and after the loss of each step."""
    path = Path(folder, "train.py")
    path.write_text(f"""import json, os, pickle, random, signal, sys, time
from pathlib import Path
import numpy, torch
torch.manual_seed(0)
model, scale = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), 1.0
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", enabled=False)
{before}
for step in range(1, {steps} + 1):
    loss = model(torch.randn(2, 3) * scale).square().mean()
    {each_step}
    optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
{after}
""")
    return "--", sys.executable, path


def line_at(source):
    file, _, number = source.rpartition(":")
    return Path(file).read_text().splitlines()[int(number) - 1]
