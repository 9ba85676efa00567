import os
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from pairing.probe.digest import Lanes, Xxh3
from pairing.probe.lanes import lanes
from pairing.probe.tensors import as_integers

every_digest = pytest.mark.parametrize("kind", [Xxh3, Lanes])
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8]


def digest(kind, tensor):
    digests = kind()
    digests.add(tensor)
    return digests.read()


@st.composite
def tensors_and_places(draw):
    """Constant tensors are the hard case for a weak digest."""
    size, seed = draw(st.integers(2, 300)), draw(st.integers(0, 99))
    values = torch.randint(draw(st.sampled_from([1, 2, 100])), (size,), generator=torch.Generator().manual_seed(seed))
    places = draw(st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True))
    return values.to(draw(st.sampled_from(DTYPES))), sorted(places)


@every_digest
@given(tensors_and_places(), st.sampled_from(["one flip", "two flips", "swap", "zeroed run"]), st.integers(0, 63))
def test_any_change_of_bits_changes_the_digest(kind, drawn, change, bit):
    tensor, (first, second) = drawn
    changed = tensor.clone()
    if change == "swap":
        changed[[first, second]] = tensor[[second, first]]
    elif change == "zeroed run":
        changed[first:second] = 0
    else:
        bits = as_integers(changed)
        mask = (torch.tensor(1) << bit % (8 * tensor.element_size())).to(bits.dtype)
        bits[[first, second] if change == "two flips" else [first]] ^= mask
    assume(not as_integers(changed).equal(as_integers(tensor)))
    assert digest(kind, changed) != digest(kind, tensor)


@every_digest
def test_shape_and_type_count_and_strides_do_not(kind):
    zeros, matrix = torch.zeros(12), torch.arange(12.0).view(3, 4)
    others = [
        zeros,
        zeros.view(3, 4),
        zeros.view(4, 3),
        zeros.int(),
        zeros[:0],
        zeros[:0].int(),
        zeros[0],
        zeros[:1],
        -zeros,
    ]
    assert len({digest(kind, each)[0] for each in others}) == len(others)
    assert digest(kind, matrix.t().contiguous().t()) == digest(kind, matrix)
    assert digest(kind, matrix[:, 1]) == digest(kind, torch.tensor([1.0, 5, 9]))


@given(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=20))
def test_the_lanes_are_what_their_definition_says(words):
    def mix(x):
        for shift, times in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> shift) * times % 2**32
        return x

    expected = [
        sum(mix((w + n * key) % 2**32) for n, w in enumerate(words, 1)) % 2**32 for key in (0x9E3779B1, 0x27D4EB2F)
    ]
    assert [lane % 2**32 for lane in lanes(torch.tensor(words, dtype=torch.int32)).tolist()] == expected


IN_THE_INTERPRETER = """
import torch
from pairing.probe import lanes_kernel
from pairing.probe.digest import KernelLanes, Lanes

torch.manual_seed(0)
tensors = [torch.randn(7) for _ in range(20)] + [torch.randn(70_001), torch.randn(90, 99).bfloat16().t()]
tensors += [torch.randint(-2**60, 2**60, (9,)), torch.rand(5) > 0.5, torch.empty(0), torch.tensor(1.5), torch.randn(7)]
launches, launch = [], lanes_kernel.lanes_of_rows
lanes_kernel.lanes_of_rows = lambda rows: launches.append(len(rows)) or launch(rows)
kernel, plain = KernelLanes(), Lanes()
for tensor in tensors:
    kernel.add(tensor), plain.add(tensor)
assert kernel.read() == plain.read() and sorted(launches) == [1] * 6 + [21]
"""


def test_the_kernel_gives_the_same_values_in_few_launches():
    pytest.importorskip("triton")
    assert (
        subprocess.run(
            [sys.executable, "-c", IN_THE_INTERPRETER], env=os.environ | {"TRITON_INTERPRET": "1"}
        ).returncode
        == 0
    )


@pytest.mark.parametrize("words", ["*i32", "*i16"])
def test_the_kernel_compiles_for_sm_90(words, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from pairing.probe.lanes_kernel import CONSTANTS, lanes_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {"words": words, "sums": "*i32", "length": "i64"} | dict.fromkeys(CONSTANTS, "constexpr")
    compiled = triton.compile(triton.compiler.ASTSource(lanes_kernel, signature, CONSTANTS), GPUTarget("cuda", 90, 32))
    assert "sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]
