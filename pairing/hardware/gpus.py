"""Which of torch's devices Pairing drives as GPUs, through their module's streams, events and generators."""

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
