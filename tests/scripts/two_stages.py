"""A pipeline of two stages. In step 2 of the second run, the rank and the pass that the arguments name go wrong."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

bad_rank, bad_pass = sys.argv[1:]


class Slip(nn.Module):
    def forward(self, x):
        if (os.environ["PAIRING_RUN"], str(dist.get_rank()), self.step) == ("2", bad_rank, 2):
            return x * 2 if bad_pass == "forward" else x + (x - x.detach())
        return x * 1


def train(rank):
    dist.init_process_group(
        "gloo", init_method=f"file://{os.getcwd()}/store-{os.environ['PAIRING_RUN']}", rank=rank, world_size=2
    )
    torch.manual_seed(0)
    # The later stage meets an error of the first at once, and the first meets one of the later early in its step.
    before, after = ((5, 0), (1, 9))[rank]
    slip = Slip()
    stage = nn.Sequential(*(nn.Linear(4, 4) for _ in range(before)), slip, *(nn.Tanh() for _ in range(after)))
    optimizer = torch.optim.SGD(stage.parameters())
    for slip.step in (1, 2):
        received = torch.empty(2, 4)
        if rank == 0:
            dist.send((outputs := stage(torch.ones(2, 4))).detach(), 1), dist.recv(received, 1)
            outputs.backward(received)
        else:
            dist.recv(received, 0)
            stage(received.requires_grad_()).sum().backward()
            dist.send(received.grad, 0)
        optimizer.step()


torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
