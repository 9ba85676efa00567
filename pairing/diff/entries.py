"""What a tape holds, for its operators to be run again. Memory is numbered by storage, and values are on the host."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """A tensor, as a place in a storage."""

    memory: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conjugate: bool

    @classmethod
    def of(cls, memory: int, tensor: Tensor) -> "Window":
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(memory, tensor.dtype, *layout, tensor.is_conj())


Operand = Window | Tensor
"""Indices, masks and small parts of a large constant are kept as they were."""


@dataclass(frozen=True)
class Given:
    """The contents of a storage that no operator on the tape computes."""

    memory: int
    values: Tensor


@dataclass(frozen=True)
class Call:
    node: int
    operator: Any
    description: dict[str, Any]
    """As `repro.run_operator` takes it."""
    inputs: list[Operand]
    outputs: list[Window | None]
    is_table: bool
    choices: dict[int, Tensor]
    """By the position of an output: the indices that it chose."""


@dataclass(frozen=True)
class Skipped:
    """An operator that cannot be run again. What it wrote is `Given` later, with the error that it may hold."""

    inputs: list[Window | int]
    """Of one that the tape cannot compute, only the storage."""
    memories: list[int]
    only_moves: bool = False
    """It rounds nothing, and so only passes its inputs' error on."""


@dataclass(frozen=True)
class Probed:
    ordinal: int
    window: Window | None
    own: Tensor
    right: Tensor
    """The reference's, which the suspect went on with, as far as its type holds it."""
    is_made_earlier: bool
    """A weight or an input that the tape did not see made. From one seed, two CPUs draw slightly different values."""


@dataclass(frozen=True)
class Freed:
    memory: int


Entry = Given | Call | Skipped | Probed | Freed
