"""This host's name and devices, as they can be seen without torch."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

HOST_VARIABLE = "PAIRING_HOST"


def host_name() -> str:
    """A container's own name means nothing to an operator, so the scheduler's name for the node can be given."""
    return os.environ.get(HOST_VARIABLE) or platform.node()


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


def capacity(device: str) -> tuple[int, int]:
    """How many GPUs a job can use here, and the bytes of the smallest; or the CPU's cores, and 0."""
    if device in ("auto", "cuda") and (present := gpus()[0]):
        import pynvml

        sizes = []
        for gpu in present:
            with suppress(pynvml.NVMLError):
                sizes.append(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu.id)).total)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return len(visible.split(",")) if visible else len(present), min(sizes, default=0)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 0
