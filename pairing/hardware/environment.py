"""Which device a rank computes on, and everything about its software that can change a bit."""

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import torch

import pairing
from pairing.hardware.gpus import gpu_id, gpu_module, gpus_like, is_gpu
from pairing.hardware.inventory import Device, System, cpu, gpus, host_name, system

KERNEL_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
"""The environment variables that choose an operator's kernel. The rest choose the order of a reduction."""
GPU_KERNEL_VARIABLES = (*KERNEL_VARIABLES, "CUBLAS_WORKSPACE_CONFIG")
"""cuBLAS chooses among the algorithms that fit its workspace."""
_FLAGS = sorted((*GPU_KERNEL_VARIABLES, "NCCL_ALGO", "NCCL_PROTO", "XLA_FLAGS"))


@dataclass(frozen=True)
class Machine:
    host: str
    device: Device
    host_devices: list[Device]
    environment: dict[str, str]
    system: System
    software: dict[str, str]
    notes: list[str] = field(default_factory=list)
    other_devices: list[Device] = field(default_factory=list)
    """The further accelerators that a script's rank computes on."""


def identify(device: torch.device) -> Device:
    if is_gpu(device.type):
        unlisted = Device(device.type, gpu_id(device), gpu_module().get_device_properties(device).name)
        return next((gpu for gpu in gpus()[0] if gpu.id == unlisted.id), unlisted)
    if device.type == "xla":
        import torch_xla

        if (kind := f"XLA {torch_xla.runtime.device_type()}") == "XLA CPU":
            return Device("xla", f"{kind} {cpu().id}", f"{kind} {cpu().name}")
        return Device("xla", f"{kind} {torch_xla.runtime.global_ordinal()}", kind)
    return cpu() if device.type == "cpu" else Device(device.type, str(device), device.type)


def describe_machine(device: torch.device, *other_devices: torch.device) -> Machine:
    (identity, *others), (accelerators, driver) = map(identify, (device, *other_devices)), gpus()
    environment = {
        "pairing": pairing.__version__,
        "torch": str(torch.__version__),
        "threads": str(torch.get_num_threads()),
        "CPU capability": torch.backends.cpu.get_cpu_capability(),
    }
    if flushes_to_zero():
        environment["flush-to-zero"] = "on"
    if is_gpu(device.type):
        environment |= {"driver": driver, "CUDA": str(torch.version.cuda)}
    elif device.type == "xla":
        import torch_xla

        environment["torch-xla"] = torch_xla.__version__
        if torch_xla.runtime.device_type() == "CPU":  # It splits its work, and so its sums, by the number of cores.
            environment["cores"] = str(os.cpu_count())
    environment["device"] = " and ".join(dict.fromkeys(each.name for each in (identity, *others)))
    environment |= {name: os.environ[name] for name in _FLAGS if name in os.environ}
    software = cuda_libraries() if device.type == "cuda" else {}
    return Machine(host_name(), identity, [cpu(), *accelerators], environment, system(), software, [], others)


def flushes_to_zero() -> bool:
    """`torch.set_flush_denormal` turns that on for a thread, and so may loading a library built with -ffast-math."""
    return sys.float_info.min / 2 == 0


def process_as_launched(device: torch.device, without: str) -> dict[str, object]:
    """What it takes to start another process that computes as this one does. `without` names a variable to drop."""
    variables = {name: value for name, value in os.environ.items() if name != without}
    how: dict[str, object] = {"python": sys.executable, "directory": os.getcwd(), "variables": variables}
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return how | {"cores": sorted(cores), "device": str(device)}


def where_it_computes(device: torch.device, without: str) -> dict[str, object]:
    """The fields of a `ThisHost`."""
    others = {each.index: asdict(identify(each)) for each in gpus_like(device)}
    return {"launch": process_as_launched(device, without), "device": asdict(identify(device)), "other_gpus": others}


def cuda_libraries() -> dict[str, str]:
    """As the loaded libraries give their own versions. They need not be the ones that torch was built with."""
    versions, number = {}, ctypes.c_int()

    def loaded(name: str) -> ctypes.CDLL:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)

    with suppress(OSError):
        cublas, parts = loaded(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}"), []
        for part in range(3):  # MAJOR_VERSION, MINOR_VERSION and PATCH_LEVEL.
            cublas.cublasGetProperty(part, ctypes.byref(number))
            parts.append(str(number.value))
        versions["cuBLAS"] = ".".join(parts)
    try:
        loaded("libnccl.so.2").ncclGetVersion(ctypes.byref(number))
        versions["NCCL"] = f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"
    except OSError:  # It is linked into torch, or absent.
        with suppress(AttributeError):
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions
