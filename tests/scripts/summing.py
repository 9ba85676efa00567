"""Three ranks add up equal numbers in each run, but take other places in the ring, as on other links they would."""

import os
import tempfile

import torch
import torch.distributed as dist


def train(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    ring = [0, 1, 2] if os.environ["PAIRING_RUN"] == "1" else [1, 2, 0]
    group = dist.new_group(ring, sort_ranks=False)
    part = torch.randn(3000, generator=torch.Generator().manual_seed(rank))
    dist.all_reduce(part, group=group)
    torch.nn.Tanh()(part)
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (f"{tempfile.mkdtemp()}/store",), nprocs=3, start_method="fork")
