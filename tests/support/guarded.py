"""A small job, trained plainly or under `Guarded`. As a program under torchrun, it runs a list of such jobs."""

import io
import json
import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from pairing.guarded import Guarded
from pairing.probe.digest import digest_of_all
from tests.support.kernels import Defect, planted
from tests.support.programs import ROOT

WIDTH = 16
ADDMM, MM, UPDATE = "aten.addmm.default", "aten.mm.default", "aten.addcdiv_.default"


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes, self.norm, self.drop = recomputes, nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.q_proj, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return checkpoint(self.mix, x, use_reentrant=False) if self.recomputes else self.mix(x)

    def mix(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.q_proj(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.layers, self.head = nn.Sequential(Block(recomputes), Block(recomputes)), nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.head(self.layers(x))


@dataclass(frozen=True)
class Setup:
    parallel: str | None = None
    steps: int = 8
    micro_batches: int = 1
    float16: bool = False
    compiled: str | None = None
    recomputes: bool = False
    clamps: bool = False
    zero: bool = False
    device: str = "cpu"
    fault: tuple | None = None
    """Its step, rank, operator and error, and which call of that operator it strikes, once."""
    poison: tuple | None = None
    """Its step, rank and micro-batch, and the factor of that batch."""
    resume_at: int | None = None
    until_an_alarm: bool = False
    options: dict = field(default_factory=dict)


def build(setup):
    torch.manual_seed(0)
    model = Net(setup.recomputes).to(setup.device)
    if setup.parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if setup.parallel in ("tp", "fsdp+tp"):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        for block in model.layers:
            parallelize_module(block, mesh["tp"], {"q_proj": ColwiseParallel(), "down": RowwiseParallel()})
    if setup.parallel in ("fsdp", "fsdp+tp"):
        from torch.distributed.fsdp import fully_shard

        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh["dp"] if setup.parallel == "fsdp+tp" else None)
    if setup.compiled:
        torch.compiler.reset()
        model = torch.compile(model, backend=setup.compiled)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if setup.zero:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    scaler = torch.amp.GradScaler(setup.device, init_scale=2.0**19, growth_interval=4, enabled=setup.float16)
    return model, optimizer, scaler, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def batches_of(setup, step):
    replica = rank() // 2 if "tp" in (setup.parallel or "") else rank()
    generator = torch.Generator().manual_seed(1000 * step + replica)
    batches = [torch.randn(32, WIDTH, generator=generator).to(setup.device) for _ in range(setup.micro_batches)]
    if setup.poison and tuple(setup.poison[:2]) == (step, replica):
        batches[setup.poison[2]] *= setup.poison[3]
    return batches


def one_off(setup, step):
    if not setup.fault or tuple(setup.fault[:2]) != (step, rank()):
        return nullcontext()
    calls, (op, error, nth) = count(), setup.fault[2:]
    return planted(Defect(op, error=error), is_here=lambda: next(calls) == nth)


def loss_function(setup, model):
    def loss_of(inputs):
        with torch.autocast(setup.device, torch.float16, enabled=setup.float16):
            return (model(inputs).float() - inputs[:, :4].tanh()).square().mean()

    return loss_of


def weights_of(model):
    return digest_of_all(x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.state_dict().values())


def between_steps(setup, model, schedule):
    schedule.step()
    if setup.clamps:
        [*model.parameters()][-1].detach().clamp_(-0.05, 0.05)


def train_plainly(setup):
    """It leaves out a poisoned batch, but for its random numbers."""
    model, optimizer, scaler, schedule = build(setup)
    loss_of = loss_function(setup, model)
    for step in range(1, setup.steps + 1):
        optimizer.zero_grad()
        for number, batch in enumerate(batches_of(setup, step), start=1):
            with model.no_sync() if setup.parallel == "ddp" and number < setup.micro_batches else nullcontext():
                scaler.scale(loss_of(batch) / setup.micro_batches).backward()
        if not (setup.poison and setup.poison[0] == step):
            scaler.unscale_(optimizer)
            if setup.parallel not in ("tp", "fsdp+tp"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer), scaler.update()
        between_steps(setup, model, schedule)
    return weights_of(model)


def train_guarded(setup, out):
    def guard(model, optimizer, scaler):
        clip = None if setup.parallel in ("tp", "fsdp+tp") else 0.5
        return stack.enter_context(Guarded(model, optimizer, clip=clip, scaler=scaler, out=out, **setup.options))

    with ExitStack() as stack:
        *parts, schedule = build(setup)
        guarded = guard(*parts)
        for step in range(1, setup.steps + 1):
            with one_off(setup, step):
                guarded.accumulate(loss_function(setup, parts[0]), batches_of(setup, step))
            between_steps(setup, parts[0], schedule)
            if setup.until_an_alarm and guarded.alarms:
                break
            if step == setup.resume_at:
                states = [each.state_dict() for each in (*parts, schedule, guarded)]
                torch.save([states, torch.get_rng_state()], file := io.BytesIO())
                *parts, schedule = build(setup)
                guarded, (states, generator) = guard(*parts), torch.load(io.BytesIO(file.getvalue()))
                for each, state in zip((*parts, schedule, guarded), states, strict=True):
                    each.load_state_dict(state)
                torch.set_rng_state(generator)
        alarms = [each.model_dump(mode="json") for each in guarded.alarms]
        found = {"weights": weights_of(parts[0]), "scale": parts[2].get_scale()}
        return found | {"alarms": alarms, "state": guarded.state_dict()}


def compare(setup, out):
    healthy = replace(setup, fault=None)
    return train_guarded(setup, out) | {"healthy": train_plainly(healthy)}


def answers(found, *fields):
    return {(each["step"], each["outcome"], *map(each.get, fields)) for each in found["alarms"]}


def on_ranks(folder, setups, num_ranks=2, env=None):
    """Each job's result. The ranks must agree on all of it."""
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={num_ranks}"
    jobs = json.dumps({name: vars(each) for name, each in setups.items()})
    line = [*torchrun, "-m", __name__, str(folder), jobs]
    done = subprocess.run(line, cwd=ROOT, env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    first, *others = (json.loads((folder / f"rank{each}.json").read_text()) for each in range(num_ranks))
    for name, found in first.items():
        own = {"state": None} | ({"weights": None} if "copies of" in str(found["alarms"]) else {})
        assert all(found | own == each[name] | own for each in others)
    return first


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, results = Path(sys.argv[1]), {}
    for name, fields in json.loads(sys.argv[2]).items():
        results[name] = compare(Setup(**fields), folder / name)
    (folder / f"rank{rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
