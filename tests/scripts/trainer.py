"""Trains for 6 steps and saves after the third. Each argument is a habit or a mistake, or `resume`."""

import copy
import json
import os
import random
import sys
import threading
import time
from datetime import datetime
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

habits, is_varied = set(sys.argv[1:]), os.environ.get("VARIED") == "b"
torch.manual_seed(0)
data = torch.randn(8, 4, 4)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4))
model.register_buffer("gain", torch.ones(()), persistent=False)
parameters = [*model[0].parameters(), *model[3].parameters()]
if "swapped" in habits:
    parameters = parameters[2:] + parameters[:2]
optimizer = torch.optim.AdamW(parameters, lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 + done)
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
average, spare = copy.deepcopy(model), nn.Linear(2, 2)
spare.weight.data.fill_(os.getpid())
parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler, "average": average}

start = 0
if "resume" in habits:
    start, saved = 3, torch.load("saved.pt")
    for name, part in parts.items():
        if f"no-{name}" not in habits:
            part.load_state_dict(saved[name])
    if "no-buffer" not in habits:
        model.gain.copy_(saved["gain"])
    torch.set_rng_state(saved["generator"])
    if "extra-draw" in habits:
        torch.rand(())
order = list(range(6 - start) if "no-position" in habits else range(start, 6))
if "reordered" in habits and is_varied:
    order[1:3] = order[2], order[1]
if "listing" in habits:
    order = [int(name) for name in os.listdir("shards")]
if "sorted-later" in habits:
    order = [int(path.name) for path in Path("shards").iterdir()]
    order.sort()
if "clock" in habits:
    now = datetime.now().microsecond
    data += torch.rand((), generator=torch.Generator().manual_seed(now))
if "cache" in habits:
    if not os.path.exists("noise.npy"):
        numpy.save("noise.npy", numpy.random.rand(4))
    data += torch.from_numpy(numpy.load("noise.npy"))

for step, batch in enumerate(order, start + 1):
    if "evaluation" in habits and is_varied and step == 3:
        torch.randperm(4)  # To choose what to evaluate.
    inputs = data[batch].clone().requires_grad_("recomputed" in habits)
    outputs = checkpoint(model, inputs, use_reentrant=True) if "recomputed" in habits and is_varied else model(inputs)
    loss = (outputs * model.gain).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), schedule.step()
    model.gain *= 0.9
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.data.lerp_(weight.data, random.random() if "noisy-average" in habits else 0.1)
    print(loss.item())
    if step == 3:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"gain": model.gain, "generator": torch.get_rng_state()}, "saved.pt")

result = {"scores": torch.tensor(numpy.random.rand(2))}
if "thread" in habits:
    threading.Thread(target=torch.save, args=(result, f"{time.time()}.pt")).start()
if "safetensors" in habits:
    from safetensors.torch import save_file

    save_file(result, "result.safetensors")
if "checkpoint" in habits:
    import torch.distributed.checkpoint

    torch.distributed.checkpoint.save(result, checkpoint_id="result", no_dist=True)
if "score" in habits:
    Path("score.tmp").write_text(json.dumps(result["scores"].tolist()))
    os.replace("score.tmp", "score.json")
if "log" in habits:
    import logging

    logging.basicConfig(filename="train.log", filemode="w")
    logging.error(time.time())
