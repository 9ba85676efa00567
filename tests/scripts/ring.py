"""Two ranks hand each other their keys inside a module, as ring attention does.

The suspect's rank 1 once sends a wrong bit. With `early`, the receive is posted a module before the one that reads it.
"""

import ctypes
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
dist.ProcessGroup._get_sequence_number_for_group = lambda _: 0  # NCCL counts no send or receive.
rank, has_erred = dist.get_rank(), Path("has-erred")


class Send(nn.Module):
    def forward(self, values):
        self.theirs, ours = torch.empty_like(values), values.detach() * 2
        if (rank, os.environ["PAIRING_RUN"]) == (1, "2") and not has_erred.is_symlink():
            has_erred.symlink_to("once")  # A rerun is not shown the files of the first launch.
            ctypes.c_ubyte.from_address(ours.data_ptr() + 2).value ^= 64
        self.transfers = [dist.isend(ours, 1 - rank), dist.irecv(self.theirs, 1 - rank)]
        return values


class Attend(nn.Module):
    def forward(self, values):
        if sys.argv[1] != "early":
            send.forward(values)
        for transfer in send.transfers:
            transfer.wait()
        return values * send.theirs


torch.manual_seed(0)
send = Send()
model = nn.Sequential(nn.Linear(4, 4), send if sys.argv[1] == "early" else nn.Identity(), Attend())
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(4) + rank).sum().backward()
optimizer.step()
