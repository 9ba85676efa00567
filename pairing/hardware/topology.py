"""What decides the order in which NCCL adds: its settings, and how a rank's GPU is linked to the others."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pairing.hardware.gpus import gpu_id, gpu_module
from pairing.hardware.inventory import gpus

# These name a host's own files and addresses, or only log.
_LEFT_OUT = re.compile(r"NCCL_(DEBUG.*|.*_FILE|HOSTID|COMM_ID|(SOCKET|RAS|PROFILER)_.*)")
_SETTING = re.compile(r"^(NCCL_\w+)=(.*)", re.MULTILINE)
# NVML's closest common ancestor of two GPUs, as `nvidia-smi topo -m` names it.
_PATHS = {0: "board", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


def order_of_sums(device: torch.device, num_ranks: int) -> dict[str, str]:
    """Two ranks' sum is the same in either order. What cannot be read is left out, as unknown."""
    if num_ranks < 3:
        return {}
    found = {"NCCL settings": _nccl_settings(), "ranks on the host": os.environ.get("LOCAL_WORLD_SIZE", "")}
    return {name: value for name, value in (found | {"GPU links": _links_of(device)}).items() if value}


def _nccl_settings() -> str:
    """The environment's, over the user's file, over the host's."""
    settings: dict[str, str] = {}
    for file in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with suppress(OSError):
            settings.update(_SETTING.findall(Path(file).read_text(errors="replace")))
    settings |= {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    return " ".join(f"{name}={settings[name]}" for name in sorted(settings) if not _LEFT_OUT.fullmatch(name)) or "none"


def _links_of(device: torch.device) -> str:
    """To each GPU that the job sees, in its order. A rank that sees only its own lists all of the host's."""
    if not (on_the_host := gpus()[0]):
        return ""
    import pynvml as nvml

    def link(ours: Any, theirs: Any) -> str:
        if nvml.nvmlDeviceGetP2PStatus(ours, theirs, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK:
            return f"NV{_num_nvlinks(nvml, ours)}"
        return _PATHS.get(nvml.nvmlDeviceGetTopologyCommonAncestor(ours, theirs), "other")

    seen = [gpu_id(torch.device(device.type, index)) for index in range(gpu_module().device_count())]
    own, peers = gpu_id(device), seen if len(seen) > 1 else [each.id for each in on_the_host]
    with suppress(nvml.NVMLError):
        handle = nvml.nvmlDeviceGetHandleByUUID
        return " ".join("X" if each == own else link(handle(own), handle(each)) for each in peers)
    return ""


def _num_nvlinks(nvml: Any, gpu: Any) -> int:
    """Those that are up."""
    count = 0
    for number in range(nvml.NVML_NVLINK_MAX_LINKS):
        with suppress(nvml.NVMLError):
            count += nvml.nvmlDeviceGetNvLinkState(gpu, number) == nvml.NVML_FEATURE_ENABLED
    return count
