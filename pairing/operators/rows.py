"""The dimensions along which an operator treats its rows apart, so that they can be rotated, or a few picked out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairing.operators.logged import is_list_wise
from pairing.operators.vetted import MATMULS, SOFTMAXES, SUMS, family_of

_LIST_WISE_SUMS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


class Axis(NamedTuple):
    size: int
    inputs: list[int | None]
    """For each tensor, its dimension. None if all rows share the whole tensor."""
    outputs: list[int | None]


def free_axes(
    operator: Any, given: Mapping[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Axis]:
    """The outermost first. `given` has the arguments by name, and no tensor is among the `inputs` twice."""
    tensors, axes = [*inputs, *outputs], []
    for dimensions in _dimensions(operator, given, tensors, outputs[0]):
        found = [
            dimension % each.ndim if dimension is not None and -each.ndim <= dimension < each.ndim else None
            for each, dimension in zip(tensors, dimensions, strict=True)
        ]
        sizes = [
            1 if dimension is None else each.shape[dimension] for each, dimension in zip(tensors, found, strict=True)
        ]
        if (size := sizes[len(inputs)]) > 1 and set(sizes) <= {1, size}:
            found = [dimension if length == size else None for dimension, length in zip(found, sizes, strict=True)]
            axes.append(Axis(size, found[: len(inputs)], found[len(inputs) :]))
    return axes


def _dimensions(
    operator: Any, given: Mapping[str, Any], tensors: list[Tensor], result: Tensor
) -> Iterator[list[int | None]]:
    name, from_the_right = family_of(str(operator)), range(-result.ndim, 0)

    def on_all(dimension: int, but: object = None) -> list[int | None]:
        return [None if each is but else dimension for each in tensors]

    if torch.Tag.pointwise in operator.tags or (is_list_wise(str(operator)) and name not in _LIST_WISE_SUMS):
        yield from map(on_all, from_the_right)
    elif name in MATMULS:
        left, right = [each for key, each in given.items() if isinstance(each, Tensor) and key != "out"][-2:]
        yield from (on_all(-3), on_all(-2, but=right), on_all(-1, but=left))
    elif name in SOFTMAXES:
        yield from (on_all(each) for each in from_the_right if (each - given["dim"]) % result.ndim)
    elif name == "native_layer_norm":
        yield from map(on_all, from_the_right[: -len(given["normalized_shape"])])
    elif name in SUMS and given.get("dim") and (ndim := given["self"].ndim):
        kept = [each for each in range(ndim) if each not in {dimension % ndim for dimension in given["dim"]}]
        for place, dimension in enumerate(kept):
            yield [dimension if each is given["self"] or given.get("keepdim") else place for each in tensors]
    elif name.startswith("_scaled_dot_product"):  # The batch, and the heads.
        yield from ([dimension if each.ndim > 2 else None for each in tensors] for dimension in (0, 1))
    elif name == "convolution":
        yield [0 if each is given["input"] or each is result else None for each in tensors]
