"""Pipeline, tensor and data parallelism together, on the CPU. The ranks that are left over form the pipeline's stages.

pairing run -- torchrun --nproc-per-node 8 --master-port {port} examples/three_d.py --tp 2 --dp 2
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}
parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--dp", type=int, default=1)
parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
options = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


dist.init_process_group("gloo")
num_stages = dist.get_world_size() // (options.dp * options.tp)
mesh = dist.init_device_mesh("cpu", (num_stages, options.dp, options.tp), mesh_dim_names=("pp", "dp", "tp"))
index = mesh["pp"].get_local_rank()

torch.manual_seed(index)
model = nn.Sequential(Block(), Block())
for block in model if options.tp > 1 else ():
    parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
if options.dp > 1:
    fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters())
stage = PipelineStage(model, index, num_stages, torch.device("cpu"), group=mesh["pp"].get_group())
schedule = SCHEDULES[options.schedule](stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)

data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
for _ in range(3):
    inputs, targets = torch.randn(2, 8, 16, generator=data)
    schedule.step(*[inputs] * stage.is_first, target=targets if stage.is_last else None)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
