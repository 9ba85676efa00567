"""Trains 60 tiny modules until it is stopped, and notes when each tenth step ends, as a run folder does."""

import json
import sys
import time
from itertools import count
from pathlib import Path

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(20)))
optimizer, out = torch.optim.AdamW(model.parameters(), fused=True), Path(sys.argv[1])
out.mkdir()
with (out / "events.jsonl").open("w") as events:
    for step in count(1):
        for _ in range(10):
            model(torch.randn(2, 4)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(json.dumps({"event": "step", "step": step, "time": time.time()}), file=events, flush=True)
