"""Which of torch's devices Pairing drives as GPUs, through their module's streams, events and generators."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def is_gpu(kind: str) -> bool:
    """ROCm is `cuda` to torch too. A backend that registers as torch's private-use device has the same interface."""
    return kind in ("cuda", torch._C._get_privateuse1_backend_name())


def gpu_kind() -> str:
    """The kind that this torch has, whether or not the host has any."""
    private = torch._C._get_privateuse1_backend_name()
    return private if hasattr(torch, private) else "cuda"


def gpu_module() -> Any:
    """`torch.cuda`, as a rule."""
    return getattr(torch, gpu_kind())


def gpu_id(device: torch.device) -> str:
    return f"GPU-{gpu_module().get_device_properties(device).uuid}"


def gpu_sizes() -> list[int]:
    """The bytes of each GPU that this process can use. Under MIG, torch may count more than it can open."""
    sizes = []
    with suppress(RuntimeError, AssertionError):
        for index in range(gpu_module().device_count()):
            sizes.append(gpu_module().get_device_properties(index).total_memory)
    return sizes


def kernels_launched_by(run: Callable[[], object], device: torch.device) -> list[str]:
    """The profiler lists copies and memsets as a GPU's events too. They compute nothing, and are left out."""
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[activities.CUDA if device.type == "cuda" else activities.PrivateUse1]
    ) as seen:
        run()
        gpu_module().synchronize(device)
    names = {event.name for event in seen.events() if event.device_type != torch.autograd.DeviceType.CPU}
    return sorted(name for name in names if not name.startswith(("Memcpy ", "Memset ")))


def is_capturing(device: torch.device | None) -> bool:
    """Whatever runs then becomes part of a CUDA graph, and waiting for the device would break it."""
    return (
        device is not None
        and device.type != "cpu"
        and is_gpu(device.type)
        and gpu_module().is_current_stream_capturing()
    )


def spare_bytes(device: torch.device) -> int:
    """How much of a GPU's memory this process has never needed, even at its peak."""
    gpu = gpu_module()
    free: int = gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.max_memory_allocated(device)
    return max(free, 0)


def gpus_like(device: torch.device) -> list[torch.device]:
    """The others of its model that this process can see. A CPU has none."""
    if not is_gpu(device.type):
        return []
    model_of = gpu_module().get_device_name
    others = (torch.device(device.type, each) for each in range(gpu_module().device_count()) if each != device.index)
    return [each for each in others if model_of(each) == model_of(device)]
