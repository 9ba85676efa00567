"""Chooses a rank's device, and makes it deterministic."""

import os

import torch

from pairing.job.errors import UsageError
from pairing.job.inventory import gpus
from pairing.job.options import Job


def choose_device_kind(job: Job, num_local_ranks: int) -> str:
    """Runs before the ranks are forked, so it counts GPUs without starting CUDA."""
    if job.device == "cpu":
        return "cpu"
    num_usable, (present, _) = torch.cuda.device_count(), gpus()
    if job.device == "auto" and not num_usable and not present:
        return "cpu"
    if not num_usable:
        raise UsageError(
            f"--device {job.device}: torch {torch.__version__} can use none of this host's {len(present)} GPUs; "
            "install a CUDA build of torch, or pass --device cpu to test the CPU alone"
        )
    if num_usable < num_local_ranks:
        raise UsageError(f"{num_local_ranks} ranks need a GPU each, and this host has {num_usable}; lower --tp or --dp")
    return "cuda"


def open_device(kind: str, local_rank: int, threads: int) -> torch.device:
    torch.set_num_threads(threads)
    if kind == "cpu":
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
