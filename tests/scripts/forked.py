"""`forked.py RANKS PORT SCRIPT ARGUMENTS` stands in for torchrun, and imports torch once for all ranks."""

import os
import runpy
import sys

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining

_, size, port, *sys.argv = sys.argv


def run(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    torch.set_num_threads(1)
    runpy.run_path(sys.argv[0], run_name="__main__")


torch.multiprocessing.start_processes(run, nprocs=int(size), start_method="fork")
