"""Which device a rank computes on, and everything about its software that can change a bit."""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass, field

import torch

import pairing
from pairing.hardware.gpus import gpu_id, gpu_module, is_gpu
from pairing.hardware.inventory import DeviceIdentity, SystemIdentity, cpu, gpus, host_name, system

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
    device: DeviceIdentity
    host_devices: list[DeviceIdentity]
    environment: dict[str, str]
    system: SystemIdentity
    software: dict[str, str]
    notes: list[str] = field(default_factory=list)


def describe_machine(device: torch.device) -> Machine:
    processor, (accelerators, driver) = cpu(), gpus()
    identity = processor
    environment = {
        "pairing": pairing.__version__,
        "torch": str(torch.__version__),
        "threads": str(torch.get_num_threads()),
        "CPU capability": torch.backends.cpu.get_cpu_capability(),
    }
    if is_gpu(device.type):
        unlisted = DeviceIdentity(device.type, gpu_id(device), gpu_module().get_device_properties(device).name)
        identity = next((gpu for gpu in accelerators if gpu.id == unlisted.id), unlisted)
        environment |= {"driver": driver, "CUDA": str(torch.version.cuda)}
    elif device.type == "xla":
        import torch_xla

        kind = f"XLA {torch_xla.runtime.device_type()}"
        on_cpu = kind == "XLA CPU"
        number = processor.id if on_cpu else torch_xla.runtime.global_ordinal()
        identity = DeviceIdentity("xla", f"{kind} {number}", f"{kind} {processor.name}" if on_cpu else kind)
        environment["torch-xla"] = torch_xla.__version__
        if on_cpu:  # That runtime splits its work, and so its sums, by the number of cores.
            environment["cores"] = str(os.cpu_count())
    elif device.type != "cpu":
        identity = DeviceIdentity(device.type, str(device), device.type)
    environment["device"] = identity.name
    environment |= {name: os.environ[name] for name in _FLAGS if name in os.environ}
    software = cuda_libraries() if device.type == "cuda" else {}
    return Machine(host_name(), identity, [processor, *accelerators], environment, system(), software)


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
