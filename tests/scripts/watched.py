"""A healthy job of the kinds that its arguments name: `watched.py STEPS KIND...`. It prints a digest of its weights."""

import hashlib
import os
import random
import sys
import threading
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

steps, kinds = int(sys.argv[1]), set(sys.argv[2:])
device, width = os.environ.get("DEVICE", "cpu"), int(os.environ.get("WIDTH", 32))
dtype = next((getattr(torch, each) for each in ("bfloat16", "float16") if each in kinds), torch.float32)
torch.set_num_threads(int(os.environ.get("THREADS", 1)))
if "unseeded" not in kinds:
    torch.manual_seed(0), random.seed(0)
if "RANK" in os.environ:
    store, rank, size = next(dist.rendezvous("env://"))  # torchrun's store outlives a restart, with its old addresses.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
rank = dist.get_rank() if dist.is_initialized() else 0
noise = torch.Generator()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.gate = nn.Linear(width, 2)

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (2, -1)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        if "draws" in kinds:
            x = x + torch.rand(x.shape, generator=noise).exp()
        scores = self.gate(x).softmax(-1)
        if "experts" in kinds:
            chosen = (scores[..., 0] > 0.5).nonzero(as_tuple=True)
            return x.index_put(chosen, self.down(F.silu(self.up(x[chosen]))) * scores[chosen][:, :1], accumulate=True)
        return x + self.down(F.dropout(F.silu(self.up(x)), 0.1 if "dropout" in kinds else 0)) * scores[..., :1] * 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, width), nn.Linear(width, 64)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        if "conv" in kinds:
            self.blocks.append(nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.GELU()))
            self.blocks.append(nn.Sequential(nn.Unflatten(2, (2, -1)), nn.Conv2d(16, 16, 3, padding=1), nn.Flatten(2)))
            self.blocks.append(nn.Sequential(nn.MaxPool1d(2), nn.Upsample(scale_factor=2, mode="linear")))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            is_checkpointed = {"checkpoint", "reentrant"} & kinds
            x = checkpoint(block, x, use_reentrant="reentrant" in kinds) if is_checkpointed else block(x)
        return self.head(x)


model = net = Net().to(device, torch.float32 if "autocast" in kinds else dtype)
if {"ddp", "bypass", "apart"} & kinds:
    wrapper = nn.parallel.DistributedDataParallel(net)
    model = net if "bypass" in kinds else wrapper
if "fsdp" in kinds:
    from torch.distributed.fsdp import fully_shard

    for each in (*net.blocks, net):
        fully_shard(each)
if "tensor-parallel" in kinds:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in net.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
if "compile" in kinds:
    model = torch.compile(model)
is_fused = not {"fsdp", "tensor-parallel", "unfused"} & kinds
optimizer = None if "by-hand" in kinds else torch.optim.AdamW(net.parameters(), 1e-3, eps=1e-4, fused=is_fused)
scaler = torch.amp.GradScaler(device, enabled={"autocast", "float16"} <= kinds)
data = torch.Generator().manual_seed(0 if "tensor-parallel" in kinds else rank)


def scribble():
    while threading.main_thread().is_alive():
        net.embed.weight.data.mul_(0.9999)
        time.sleep(0)


if "race" in kinds:
    threading.Thread(target=scribble).start()

for step in range(1, steps + 1):
    tokens = torch.randint(64, (4, 16), generator=data).to(device, non_blocking=True)
    with wrapper.no_sync() if "apart" in kinds else nullcontext():
        with torch.autocast(device, dtype) if "autocast" in kinds else nullcontext():
            loss = F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())
        scaler.scale(loss).backward()
    if optimizer:
        scaler.step(optimizer), scaler.update()
    for weight in net.parameters() if not optimizer or "data" in kinds else ():
        weight.data -= 1e-3 * weight.grad.nan_to_num()
    if "flip" in kinds and (step, rank) == (5, 1):
        net.head.weight.data[3, 3] *= -1
    if "crash-once" in kinds and step == steps // 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
    net.zero_grad()
    if "verbose" in kinds:
        print(step, flush=True)
    time.sleep(float(os.environ.get("PAUSE", 0)))

weights = (getattr(each, "_local_tensor", each).detach().cpu().float().numpy().tobytes() for each in net.parameters())
graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
print(f"{rank} {hashlib.sha1(b''.join(weights)).hexdigest()} {torch.rand(())} {random.random()} {graphs}\n", end="")
if dist.is_initialized():
    dist.destroy_process_group()
