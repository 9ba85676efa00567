"""The precision that each side declares, and the roundings that an honest computation may therefore make."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pairing.probe.tensors import dtype_name
from pairing.record import Record

MASKED = -1e9
"""Scores are masked with minus infinity, or with any number that is at least this low."""
_MANTISSA_BITS = {"tf32": 10, "bf16": 7}


class Declared(Record):
    """A cast inside a block declares nothing, since it may be the bug."""

    weights: str = "float32"
    """The type of most of its parameters."""
    autocast: str | None = None
    factors: dict[str, str] = {}
    """For `matmul` and `conv`: what torch's flags let it cut their float32 factors to."""

    @property
    def types(self) -> set[str]:
        return {self.weights, self.autocast or self.weights}


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def is_inexact(value: Tensor | torch.dtype) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_floating_point or dtype.is_complex


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def coarsest(*types: torch.dtype | None) -> torch.dtype:
    return max(filter(None, types), key=unit_roundoff)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Still in float64. What is finite stays so, as the lowest number does that stands for a mask."""
    if values.is_complex():
        return torch.complex(rounded(values.real, dtype), rounded(values.imag, dtype))
    if not values.is_floating_point() or dtype is torch.float64:
        return values
    largest = torch.finfo(dtype).max
    return (
        values.clamp(-largest, largest)
        .to(dtype.to_real() if dtype.is_complex else dtype)
        .to(values.dtype)
        .where(values.isfinite(), values)
    )


def truncated(values: Tensor, to: str) -> Tensor:
    """As a matrix unit may cut a float32 factor."""
    if values.dtype is not torch.float64:
        return values
    return (values.view(torch.int64) & -(1 << 52 - _MANTISSA_BITS[to])).view(torch.float64)


@dataclass(frozen=True)
class Precision:
    """What one side's logged operators must allow for, to stand for both sides."""

    weights: torch.dtype | None
    """The other side's type, if that is coarser. Then every operator may round to it."""
    autocast: torch.dtype | None
    """Likewise. Then matmuls may, and whatever reads their results."""
    factors: dict[str, str]
    declared: frozenset[str]
    undeclared: frozenset[str]
    """Types that only this side casts to, and that neither declares. Rounding to those is not allowed for."""
    arithmetic: torch.dtype
    """That of sums and of a library's functions."""

    @classmethod
    def between(cls, ours: Declared, theirs: Declared, only_ours: Iterable[str]) -> "Precision":
        """`only_ours` has the floating-point types that the other side has not used at all."""

        def if_coarser(name: str | None, *own: str) -> torch.dtype | None:
            limit = unit_roundoff(coarsest(*map(dtype_named, own)))
            return dtype_named(name) if name and unit_roundoff(dtype_named(name)) > limit else None

        declared = ours.types | theirs.types
        arithmetic = "float64" if declared == {"float64"} else "float32"
        return cls(
            weights=if_coarser(theirs.weights, ours.weights),
            autocast=if_coarser(theirs.autocast, *ours.types),
            factors=dict(sorted([*ours.factors.items(), *theirs.factors.items()], key=lambda each: each[1] == "bf16")),
            declared=frozenset({arithmetic, *declared}),
            undeclared=frozenset(name for name in only_ours if if_coarser(name, arithmetic, *declared)),
            arithmetic=dtype_named(arithmetic),
        )

    @property
    def name(self) -> str:
        lowest = dtype_name(coarsest(*map(dtype_named, self.declared)))
        return f"{lowest} with {min(self.factors.values())} matmuls" if self.factors and lowest == "float32" else lowest

    def allowed(self, dtype: torch.dtype) -> torch.dtype:
        """For a result that this side stored in that type."""
        return self.arithmetic if dtype_name(dtype) in self.undeclared else dtype

    def admits(self, dtype: torch.dtype) -> bool:
        """Whether the other side may store a tensor in that type."""
        return unit_roundoff(dtype) <= unit_roundoff(coarsest(*map(dtype_named, self.declared)))
