"""Chooses the kind of device that a job runs on. What differs between kinds is in one module each."""

import importlib
import importlib.util
import multiprocessing

import torch

from pairing.job.errors import UsageError
from pairing.job.inventory import gpus, signs_of_accelerators
from pairing.job.options import Job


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
    opened: tuple[torch.device, str] = importlib.import_module(f"{__name__}.{kind}").open(local_rank, num_local_ranks)
    return opened
