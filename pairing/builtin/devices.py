"""Chooses the kind of device that a job runs on, and opens it."""

import importlib.util
import multiprocessing
import os
import re

import torch
import torch.utils.deterministic

from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.hardware.gpus import gpu_kind, gpu_module
from pairing.hardware.inventory import gpus, signs_of_accelerators

_LOWEST_DRIVER = {"12": 525, "13": 580}
_ABOUT_THE_DRIVER = re.compile("driver on your system is too old|forward compatibility|driver version is insufficient")


def _count_gpus() -> int:
    """In a child, because this starts CUDA, and no fork survives that."""
    if gpu_kind() == "cuda" and not torch.backends.cuda.is_built():
        return 0
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_start_and_count)


def _start_and_count() -> int:
    """Torch counts with NVML, which works with a driver that is too old for its CUDA."""
    count = int(gpu_module().device_count())
    try:
        if count:
            gpu_module().init()
    except RuntimeError as error:
        if _ABOUT_THE_DRIVER.search(str(error)):  # Any other error may be the hardware's, and the ranks will meet it.
            major = str(torch.version.cuda).partition(".")[0]
            raise UsageError(
                f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, which needs NVIDIA driver "
                f"{_LOWEST_DRIVER.get(major, 'of its own time')} or later, and this host has {gpus()[1] or 'none'}; "
                "upgrade the driver, or use a torch or an image that is built for an older CUDA"
            ) from None
    return count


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
    return gpu_kind()


def open_device(kind: str, local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    """Makes a rank's device deterministic, and returns it with the backend for its collectives."""
    if kind == "cpu":  # Its kernels repeat themselves as they are, for a given number of threads.
        return torch.device("cpu"), "gloo"
    return _open_xla(local_rank, num_local_ranks) if kind == "xla" else _open_gpu(kind, local_rank)


def _open_gpu(kind: str, local_rank: int) -> tuple[torch.device, str]:
    """The workspace counts only if it is set before CUDA starts."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its backward pass is not deterministic.
    matmul = torch.backends.cuda.matmul  # The abft guard's bound needs sums in float32.
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
    gpu_module().set_device(local_rank)
    return torch.device(kind, local_rank), "nccl" if kind == "cuda" else "gloo"


def _open_xla(local_rank: int, num_local_ranks: int) -> tuple[torch.device, str]:
    # Left to itself, XLA drops bfloat16 roundings wherever it fuses operations.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false".strip()
    # Every tensor that is alive at a cut is an output of the graph, and autograd's own thread lets go of some late.
    torch.autograd.set_multithreading_enabled(False)
    import torch_xla

    if torch_xla.runtime.device_type() == "CPU":
        # That runtime's collectives return their input, with no error. With gloo, a group stages them on the host.
        return torch_xla.device(), "gloo"

    import torch_xla.distributed.xla_backend
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, num_local_ranks)
    return torch_xla.device(), "xla"
