"""The same lanes as one Triton kernel, which reads each word once."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairing.patching import with_item
from pairing.probe.lanes import KEYS, MULTIPLIERS

BLOCK = 4096
CONSTANTS = {"BLOCK": BLOCK, "KEY_0": KEYS[0], "KEY_1": KEYS[1], "TIMES_0": MULTIPLIERS[0], "TIMES_1": MULTIPLIERS[1]}


@triton.jit
def _mix(x: tl.tensor, TIMES_0: tl.constexpr, TIMES_1: tl.constexpr) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * TIMES_0
    x = (x ^ ((x >> 13) & 0x7FFFF)) * TIMES_1
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def lanes_kernel(
    words: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    KEY_0: tl.constexpr,
    KEY_1: tl.constexpr,
    TIMES_0: tl.constexpr,
    TIMES_1: tl.constexpr,
) -> None:
    """One block of one row of [rows, length]. Integer sums are exact, so the order of the atomics is of no account."""
    row = tl.program_id(1).to(tl.int64)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < length
    word = tl.load(words + row * length + offsets, mask=inside, other=0).to(tl.int32)
    position = (offsets + 1).to(tl.int32)
    first, second = _mix(word + position * KEY_0, TIMES_0, TIMES_1), _mix(word + position * KEY_1, TIMES_0, TIMES_1)
    tl.atomic_add(sums + 2 * row, tl.sum(tl.where(inside, first, 0)), sem="relaxed")
    tl.atomic_add(sums + 2 * row + 1, tl.sum(tl.where(inside, second, 0)), sem="relaxed")


_compiled: set[tuple[object, ...]] = set()


def lanes_of_rows(rows: Sequence[Tensor]) -> Tensor:
    """[rows, 2], in one launch. The rows are of one length and type."""
    words, length = torch.stack(list(rows)) if rows[1:] else rows[0], len(rows[0])
    sums = torch.zeros(len(rows), 2, dtype=torch.int32, device=words.device)
    # What Triton compiles another kernel for.
    variant = words.device, words.dtype, not words.data_ptr() % 16, not length % 16, length == 1, length >= 2**31
    if length:
        with torch.cuda.device(words.device if words.is_cuda else -1), _own_cache(variant):
            lanes_kernel[triton.cdiv(length, BLOCK), len(rows)](words, sums, length, **CONSTANTS)
    return sums


@contextmanager
def _own_cache(variant: tuple[object, ...]) -> Iterator[None]:
    """Triton's cache lies in the home folder, often on NFS, where ranks that compile at once break each other's files.

    A kernel is in memory once it has run. A script's own kernels keep the cache that it has chosen.
    """
    if variant in _compiled:
        yield
        return
    with TemporaryDirectory(prefix="pairing-triton-") as folder, with_item(os.environ, "TRITON_CACHE_DIR", folder):
        yield
    _compiled.add(variant)
