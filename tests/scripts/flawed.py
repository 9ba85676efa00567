"""A script with the flaws named in its arguments. It has no optimizer, whose import takes seconds."""

import os
import random
import sys
import time
from pathlib import Path

import numpy
import torch

flaws = sys.argv[1:]
if "torch" not in flaws and "late" not in flaws:
    torch.manual_seed(0)
model, inputs, state = torch.nn.Linear(8, 8), torch.ones(8), Path("state.pt")
if "late" in flaws:
    torch.manual_seed(0)
if "leftover" in flaws and state.exists():
    model.load_state_dict(torch.load(state))
if "python" in flaws:
    inputs = inputs * random.random()
if "numpy" in flaws:
    inputs = inputs + torch.from_numpy(numpy.random.rand(8)).float()
if "hash" in flaws:
    inputs = torch.tensor([float(word) for word in set(map(str, range(99)))])[:8]
if "data" in flaws:
    inputs = torch.tensor(numpy.random.default_rng().random(8), dtype=torch.float32)
if "memory" in flaws:
    [torch.full((8,), float(os.getpid())) for _ in range(2000)]
    inputs = torch.stack([torch.empty(8) for _ in range(200)])
if "threads" in flaws:
    inputs = inputs * torch.randn(1 << 20).mul(1e3).sum()
if "accumulate" in flaws:  # With several threads, this really does add with atomics.
    inputs = torch.zeros(8).index_put_((torch.randint(8, (1 << 21,)),), torch.randn(1 << 21), accumulate=True)
if "operator" in flaws:  # As an atomic add does, on hardware that has one.
    inputs = inputs + (0 if torch.are_deterministic_algorithms_enabled() else os.getpid())
if "attention" in flaws:  # As flash attention does, which a warning alone leaves as it is.
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    inputs = inputs + (0 if is_strict else os.getpid())
if "autotuning" in flaws:
    torch.backends.cudnn.benchmark = True
    inputs = inputs + os.getpid() * torch._C._get_cudnn_benchmark()
if "refused" in flaws:  # It has no deterministic form, and does no harm here.
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
outputs = model(inputs)
if "clock" in flaws:
    outputs = outputs * (time.time() % 1)
outputs.sum().backward()
if "leftover" in flaws:
    model.bias.data += 1
    torch.save(model.state_dict(), state)
