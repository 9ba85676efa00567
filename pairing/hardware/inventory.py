"""This host's name and devices, as they can be seen without torch."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pairing.errors import UsageError

HOST_VARIABLE = "PAIRING_HOST"
# By PCI vendor: NVIDIA's display and 3D controllers, and AMD's and Habana's processing accelerators.
_ACCELERATOR_CLASSES = {"0x10de": ("0x03",), "0x1002": ("0x12",), "0x1da3": ("0x12",)}
# Google's, by PCI device: its network cards and disks have the same vendor.
_TPUS = {("0x1ae0", device) for device in ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f")}
_LONGEST_HOST = 255
_ASK_TORCH = "from pairing.hardware.gpus import gpu_sizes; print(*gpu_sizes())"


def host_name() -> str:
    """A container's own name means nothing to an operator, so the scheduler's name for the node can be given."""
    return os.environ.get(HOST_VARIABLE) or platform.node()


def name_this_host(given: str | None) -> None:
    """For this process, and all that it starts."""
    if not (name := given or host_name()).isprintable() or len(name) > _LONGEST_HOST:
        raise UsageError(f"--host {name[:80]!a}: give at most {_LONGEST_HOST} characters, and no control character")
    if given:
        os.environ[HOST_VARIABLE] = given


@dataclass(frozen=True)
class System:
    name: str
    boot_id: str = ""


def system() -> System:
    """This machine as its operating system names it. Containers share their host's boot id."""
    try:
        return System(platform.node(), Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    except OSError:
        return System(platform.node())


@dataclass(frozen=True)
class Device:
    kind: str
    id: str
    name: str = ""
    serial: str = ""
    pci_address: str = ""


def cpu() -> Device:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return Device("cpu", f"{name} ({os.cpu_count()} cores)", name)


def gpus() -> tuple[list[Device], str]:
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
        found.append(Device(kind="cuda", **fields))
    return found, pynvml.nvmlSystemGetDriverVersion()


def signs_of_accelerators(root: Path = Path("/")) -> list[str]:
    """What shows that this host has accelerators, even if their driver is broken or a job's limits hide them."""
    signs = [f"{name}={os.environ[name]}" for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS") if os.environ.get(name)]
    for pattern in ("nvidia[0-9]*", "neuron[0-9]*", "accel[0-9]*"):
        signs += [f"/dev/{path.name}" for path in sorted(root.glob(f"dev/{pattern}"))]
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            is_listed = kind.startswith(_ACCELERATOR_CLASSES.get(vendor, ()))
            if is_listed or (vendor, (device / "device").read_text().strip()) in _TPUS:
                signs.append(f"the PCI device {device.name}")
    with suppress(ImportError):
        import pynvml

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                signs.append(f"an NVIDIA driver that fails ({error})")
    return signs


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def physical_cores(cores: Iterable[int], root: Path = Path("/")) -> list[int]:
    """The first of each set of hardware threads that share a core."""
    firsts: dict[object, int] = {}
    for core in cores:
        siblings = root / f"sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"
        firsts.setdefault(siblings.read_text() if siblings.exists() else core, core)
    return list(firsts.values())


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(filter(None, visible.split(",")))
    return [str(index) for index in range(len(_gpu_sizes()))]


@dataclass(frozen=True)
class Capacity:
    """What a job can be sized to."""

    cores: int
    gpus: int = 0
    gpu_bytes: int = 0
    """Of the smallest."""
    uncounted: str = ""
    """A sign of accelerators that torch cannot count."""


def capacity() -> Capacity:
    if not (sizes := _gpu_sizes()):
        return Capacity(len(usable_cores()), uncounted=next(iter(signs_of_accelerators()), ""))
    return Capacity(len(usable_cores()), len(sizes), min(sizes))


@cache
def _gpu_sizes() -> list[int]:
    """As a rank will see them. NVML lists whole boards, whatever MIG or CUDA_VISIBLE_DEVICES leaves of them.

    Importing torch takes seconds, so a plain CPU host is not asked. /dev/kfd is ROCm's driver.
    """
    if not (gpus()[0] or signs_of_accelerators() or Path("/dev/kfd").exists()):
        return []
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK_TORCH], capture_output=True, text=True)
    return [] if asked.returncode else list(map(int, asked.stdout.rstrip("\n").rpartition("\n")[2].split()))
