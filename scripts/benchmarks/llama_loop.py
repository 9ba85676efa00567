"""Trains a 13M-parameter Hugging Face Llama, and writes its median step time to a file."""

import json
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils._debug_mode import DebugMode
from transformers import LlamaConfig, LlamaForCausalLM

from pairing.job.architecture import PRESETS

how, out = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig.from_dict(PRESETS["small"].to_config()))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
seconds = []
for _ in range(4 if how == "debug-mode" else 8):
    tokens, started = torch.randint(256, (4, 256)), time.perf_counter()
    hashing = (DebugMode(), DebugMode.log_tensor_hashes()) if how == "debug-mode" else (nullcontext(), nullcontext())
    with hashing[0], hashing[1]:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds.append(time.perf_counter() - started)
Path(out).write_text(json.dumps(statistics.median(seconds[1:])))
