"""A healthy script, with the software difference that `DIFFERENCE` describes in JSON. The other side has none.

It steps its weights by hand, since importing an optimizer takes seconds.
"""

import json
import os
import random
from pathlib import Path

import library
import numpy
import torch
from torch import nn

difference = json.loads(os.environ.get("DIFFERENCE", "{}"))
kind, where, when = (difference.get(name) for name in ("kind", "where", "when"))
# A cache is cold, and a timer fires, in the first launch alone: the reruns then give the other side's values.
# No Python call shows that the folder is read, just as when a library written in C reads it.
is_first_launch = not Path("launched").is_dir()
Path("launched").mkdir(exist_ok=True)
DRAWS = {"torch": lambda: torch.rand(()).item(), "python": random.random, "numpy": numpy.random.rand}
for name, seed in (("torch", torch.manual_seed), ("python", random.seed), ("numpy", numpy.random.seed)):
    seed(os.getpid() * is_first_launch if (kind, where) == ("seed", name) else 0)


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.register_buffer("table", torch.ones(4), persistent=False)

    def forward(self, x):
        return x * self.table * library.GAIN + self.scale * sum(draw() for draw in DRAWS.values())


model = nn.Sequential(nn.Linear(4, 4), Noise(), nn.Linear(4, 1))
data = {"inputs": torch.ones(4, 2, 4), "labels": torch.ones(4, 2, 1), "table": model[1].table}
data["weights"] = model[2].weight.data
for step in range(4):
    if step == when and is_first_launch:
        if kind == "cache":
            data[where] += 0.5
        elif kind == "timer":
            DRAWS[where]()
        elif kind == "setting":
            model[1].scale = 0.5
    (model(data["inputs"][step]) - data["labels"][step]).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
