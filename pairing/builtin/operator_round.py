"""A round of plain operators, for the parts of a device that training does not reach."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

from pairing.builtin.normals import Normals
from pairing.builtin.round_plan import MATMUL_TYPES
from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.probe.tensors import unobserved

_SIZE_ON_CPU, _SIZE_ON_GPU = 256, 4096
_BLOCK_WORDS = 1 << 22
_BLOCKS_ON_CPU = 4
_SHARE_LEFT_FREE = 0.15
"""Of a GPU's memory: for kernels that are still to be loaded, and for the other side, if that shares the GPU."""


def run_operators(normals: Normals, scale: float, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    size = _SIZE_ON_GPU if device.type == "cuda" else _SIZE_ON_CPU
    for name in matmul_types(device):
        left, right = normals.draw((size, size)), normals.draw((size, size))
        yield f"matmul.{name}", _matmul(name, left, right.t(), scale)
    yield "memory", _wrong_bits_in_memory(normals.draw((_BLOCK_WORDS,)).view(torch.int32))


@cache
def matmul_types(device: torch.device) -> list[str]:
    """Those that this device and this torch can compute."""
    found, ones = [], torch.ones(32, 32, device=device)
    for name in MATMUL_TYPES:
        with suppress(RuntimeError):
            _matmul(name, ones, ones.t(), 1.0)
            found.append(name)
    return found


def _matmul(name: str, left: Tensor, right: Tensor, scale: float) -> Tensor:
    if name == "float64":  # A third fills the bits that a float32 leaves empty.
        return (left.double() * (scale / 3)) @ (right.double() / 3)
    if name == "tf32":
        with _tf32(left.device):
            return (left * scale) @ right
    if name == "int8":
        return torch._int_mm(*((each * 40).clamp(-127, 127).to(torch.int8) for each in (left, right)))
    left, right = (each.to(torch.float8_e4m3fn) for each in (left, right))
    factor = torch.full((), scale, dtype=torch.float32, device=left.device)
    return torch._scaled_mm(left, right, factor, factor, out_dtype=torch.float32)


@contextmanager
def _tf32(device: torch.device) -> Iterator[None]:
    if device.type != "cuda" or not torch.cuda.is_tf32_supported():
        raise NotImplementedError
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _wrong_bits_in_memory(pattern: Tensor) -> Tensor:
    """Writes the pattern to many blocks and reads it back, and then its inverse.

    A healthy device gives zeros, however much it had free. The operators stay out of attribution's log, as their
    number differs by node, and a bad address does not show when they are run again.
    """
    _empty_cache(pattern.device)
    with unobserved():
        wrong, blocks = torch.zeros_like(pattern), [torch.empty_like(pattern)]
        with suppress(torch.OutOfMemoryError):  # Another process has taken it meanwhile.
            while _has_room(pattern, len(blocks)):
                blocks.append(torch.empty_like(pattern))
        for _ in range(2):
            for block in blocks:
                block.copy_(pattern)
            for block in blocks:
                wrong |= block.bitwise_xor_(pattern)
            pattern.bitwise_not_()
    blocks.clear()
    _empty_cache(pattern.device)  # The training's tensors are too large for those blocks.
    return wrong


def _has_room(pattern: Tensor, num_blocks: int) -> bool:
    """It is asked before each block, since the other side may be taking memory at the same time."""
    if not is_gpu(pattern.device.type):
        return num_blocks < _BLOCKS_ON_CPU
    free, total = gpu_module().mem_get_info(pattern.device)
    return bool(free - pattern.nbytes >= _SHARE_LEFT_FREE * total)


def _empty_cache(device: torch.device) -> None:
    if is_gpu(device.type):
        gpu_module().empty_cache()
