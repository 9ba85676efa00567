"""Trains any causal language model of `transformers` on seeded tokens, for Pairing to pair or check.

    pairing run --steps 20 -- python examples/any_model.py openai-community/gpt2

Under torchrun, each rank takes a GPU of its own and the gradients are averaged.
"""

import argparse
import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a Hugging Face name, or a folder")
parser.add_argument("--random-weights", action="store_true", help="read only its config")
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
accelerator = torch.accelerator.current_accelerator(check_available=True)
device = torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0))) if accelerator else torch.device("cpu")

config, dtype = AutoConfig.from_pretrained(options.model), getattr(torch, options.dtype)
if options.random_weights:
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
else:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
model = model.to(device).train()
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group(torch.distributed.get_default_backend_for_device(device))
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
data = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))

for _ in range(options.steps):
    tokens = torch.randint(config.get_text_config().vocab_size, (1, options.seq_len), generator=data).to(device)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
