"""The CPU's kernels repeat themselves as they are, for a given number of threads."""

import torch


def open(local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    return torch.device("cpu"), "gloo"
