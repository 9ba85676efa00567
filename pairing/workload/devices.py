"""Chooses the kind of device that a job runs on, and opens it."""

import importlib.util
import multiprocessing
import os

import torch
import torch.utils.deterministic

from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.hardware.inventory import gpus, signs_of_accelerators


def _count_gpus() -> int:
    """In a child, because torch may start CUDA to count them, as it does under MIG, and no fork survives that."""
    if not torch.backends.cuda.is_built():
        return 0
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(torch.cuda.device_count)


def choose_device_kind(job: Job, num_local_ranks: int) -> str:
    if job.device == "xla" and not importlib.util.find_spec("torch_xla"):
        raise UsageError("--device xla needs torch-xla; install sdc-pairing[xla] in an environment of its own")
    if job.device in ("cpu", "xla"):
        return job.device
    num_usable, (present, _) = _count_gpus(), gpus()
    if job.device == "auto" and not num_usable and not present:
        if signs := signs_of_accelerators():
            raise UsageError(
                f"--device auto: this host shows {signs[0]}, but torch {torch.__version__} can use no GPU; "
                "mend the driver, torch or the job's allocation, or pass --device cpu to test the CPU alone"
            )
        return "cpu"
    if not num_usable:
        raise UsageError(
            f"--device {job.device}: torch {torch.__version__} can use none of this host's {len(present)} GPUs; "
            "install a CUDA build of torch, or pass --device cpu to test the CPU alone"
        )
    if num_usable < num_local_ranks:
        raise UsageError(
            f"{num_local_ranks} ranks need a GPU each, and this host has {num_usable}; "
            "lower tp or dp, or do without shadow-replica and its spare"
        )
    return "cuda"


def open_device(kind: str, local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    """Makes a rank's device deterministic, and returns it with the backend for its collectives."""
    if kind == "cpu":  # Its kernels repeat themselves as they are, for a given number of threads.
        return torch.device("cpu"), "gloo"
    return _open_cuda(local_rank) if kind == "cuda" else _open_xla(local_rank, num_local_ranks)


def _open_cuda(local_rank: int) -> tuple[torch.device, str]:
    """The variables count only if they are set before CUDA starts."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its backward pass is not deterministic.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # The abft guard's bound needs this.
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank), "nccl"


def _open_xla(local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    # Left to itself, XLA drops bfloat16 roundings wherever it fuses operations.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false".strip()
    import torch_xla

    if torch_xla.runtime.device_type() == "CPU":
        # That runtime's collectives return their input, with no error. With gloo, a group stages them on the host.
        return torch_xla.device(), "gloo"

    import torch_xla.distributed.xla_backend
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, num_local_ranks)
    return torch_xla.device(), "xla"
