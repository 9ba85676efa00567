"""Which device a rank computes on, and everything about its software that can change a bit."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

import pairing

# Environment variables that choose kernels, or the order of a reduction.
_FLAGS = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


@dataclass(frozen=True)
class DeviceIdentity:
    kind: str
    id: str
    name: str
    serial: str = ""
    pci_address: str = ""


def cpu() -> DeviceIdentity:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return DeviceIdentity("cpu", f"{name} ({os.cpu_count()} cores)", name)


def gpus() -> tuple[list[DeviceIdentity], str]:
    """Every NVIDIA GPU of this host, whether or not torch can see it, and their driver's version."""
    try:
        import pynvml
    except ImportError:  # A user's own environment need not have it.
        return [], ""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return [], ""
    found = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        fields = {"id": f"GPU {index} (unreadable)", "name": ""}
        # A sick GPU may answer nothing, and a consumer one has no serial.
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            fields["id"] = pynvml.nvmlDeviceGetUUID(handle)
            fields["name"] = pynvml.nvmlDeviceGetName(handle)
            fields["pci_address"] = pynvml.nvmlDeviceGetPciInfo(handle).busId
            fields["serial"] = pynvml.nvmlDeviceGetSerial(handle)
        found.append(DeviceIdentity(kind="cuda", **fields))
    return found, pynvml.nvmlSystemGetDriverVersion()


@dataclass(frozen=True)
class Machine:
    host: str
    device: DeviceIdentity
    host_devices: list[DeviceIdentity]
    environment: dict[str, str]


def describe(device: torch.device) -> Machine:
    processor, (accelerators, driver) = cpu(), gpus()
    identity = processor
    environment = {
        "pairing": pairing.__version__,
        "torch": str(torch.__version__),
        "threads": str(torch.get_num_threads()),
        "CPU capability": torch.backends.cpu.get_cpu_capability(),
    }
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        unlisted = DeviceIdentity("cuda", f"GPU-{properties.uuid}", properties.name)
        identity = next((gpu for gpu in accelerators if gpu.id == unlisted.id), unlisted)
        environment |= {"driver": driver, "CUDA": str(torch.version.cuda)}
    elif device.type != "cpu":
        identity = DeviceIdentity(device.type, str(device), device.type)
    environment["device"] = identity.name
    environment |= {name: os.environ[name] for name in _FLAGS if name in os.environ}
    return Machine(platform.node(), identity, [processor, *accelerators], environment)
