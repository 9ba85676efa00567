"""Tensors of any shape, strides and type."""

from itertools import product

import torch
from hypothesis import strategies as st

from pairing.probe.tensors import as_integers

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


@st.composite
def strided_tensors(draw):
    """Strides may be 0, overlap or leave gaps, and a dimension of one element may have any."""
    dimensions = draw(st.lists(st.tuples(st.sampled_from([0, 1, 1, 2, 3, 5]), st.integers(0, 9)), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    memory = (torch.randn(120, generator=generator) * 40).round().to(draw(st.sampled_from(DTYPES)))
    return memory.as_strided(
        [size for size, _ in dimensions], [step for _, step in dimensions], draw(st.integers(0, 3))
    )


def copy_by_elements(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    for index in product(*map(range, tensor.shape)):
        as_integers(dense)[index] = as_integers(tensor)[index].item()
    return dense
