"""One GPU for each rank. The variables count only if they are set before CUDA starts."""

import os

import torch
import torch.utils.deterministic


def open(local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its backward pass is not deterministic.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # The abft guard's bound needs this.
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank), "nccl"
