"""Trains `small` as a Hugging Face Llama until it is stopped, and notes when each step ends, as a run folder does."""

import json
import os
import sys
import time
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import torch
from torch.utils._debug_mode import DebugMode
from transformers import LlamaConfig, LlamaForCausalLM

from pairing.builtin.architecture import PRESETS

how, device, out = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig.from_dict(PRESETS["small"].to_config())).to(device)
if "ddp" in how:
    torch.distributed.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(model)
if "fsdp" in how:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group()
    for module in (*model.model.layers, model):
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
if "compiled" in how:
    model = torch.compile(model)


def loss_of(tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def plain_step(loss_of, tokens: torch.Tensor) -> float:
    (loss := loss_of(tokens)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


take_step = plain_step
if "guarded" in how:
    from pairing.guarded import Guarded

    take_step = Guarded(model, optimizer, clip=1.0).step
Path(out).mkdir(exist_ok=True)
with Path(out, f"events{os.environ.get('RANK', '').lstrip('0')}.jsonl").open("w") as events:
    for step in count(1):
        tokens = torch.randint(256, (4, 256)).to(device)
        hashing = (DebugMode(), DebugMode.log_tensor_hashes()) if how == "debug-mode" else (nullcontext(),) * 2
        with hashing[0], hashing[1]:
            loss = take_step(loss_of, tokens)
        print(json.dumps({"event": "step", "step": step, "loss": loss, "time": time.time()}), file=events, flush=True)
