import os
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from pairing.probe.digest import digest, digest_on_host
from pairing.probe.lanes import lanes_of_rows
from pairing.probe.tensors import as_integers
from tests.support.tensors import copy_by_elements, strided_tensors

every_digest = pytest.mark.parametrize("kind", ["cpu", "cuda"])
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8]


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
    assert digest_on_host(changed, kind) != digest_on_host(tensor, kind)


@every_digest
def test_shape_and_type_count(kind):
    zeros = torch.zeros(12)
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
    assert len({digest_on_host(each, kind) for each in others}) == len(others)


@settings(max_examples=400)
@given(strided_tensors())
@example(torch.arange(5)[None][:, -1])
@example(torch.tensor(5).expand(1))
def test_a_digest_is_that_of_the_elements_whatever_their_strides(tensor):
    dense = copy_by_elements(tensor)
    assert digest(tensor) == digest(dense) == digest_on_host(tensor, "cpu")
    assert digest_on_host(tensor, "cuda") == digest_on_host(dense, "cuda")


@every_digest
def test_a_tensor_of_many_blocks_has_the_digest_of_the_whole(kind):
    tensor = torch.arange(700_001.0)
    assert digest_on_host(tensor, kind) == digest_on_host(tensor, kind, [tensor])


@given(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=20))
def test_the_lanes_are_what_their_definition_says(words):
    def mix(x):
        for shift, times in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> shift) * times % 2**32
        return x

    expected = [
        sum(mix((w + n * key) % 2**32) for n, w in enumerate(words, 1)) % 2**32 for key in (0x9E3779B1, 0x27D4EB2F)
    ]
    assert [lane % 2**32 for lane in lanes_of_rows([torch.tensor(words, dtype=torch.int32)])[0].tolist()] == expected


IN_THE_INTERPRETER = """
import os, torch
from hypothesis import given, settings
from pairing.probe import lanes, lanes_kernel
from tests.support.tensors import strided_tensors

@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(strided_tensors())
def agree(tensor):
    rows = [lanes.words_of(tensor), lanes.words_of(tensor).flip(0)]
    assert all(lanes_kernel.lanes_of_rows(each).equal(lanes.lanes_of_rows(each)) for each in (rows, rows[:1]))

agree()
agree.hypothesis.inner_test(torch.randn(70_001))
assert os.environ["TRITON_CACHE_DIR"] == "the script's own"
"""


def test_the_kernel_gives_the_same_values():
    pytest.importorskip("triton")
    variables = os.environ | {"TRITON_INTERPRET": "1", "TRITON_CACHE_DIR": "the script's own"}
    assert subprocess.run([sys.executable, "-c", IN_THE_INTERPRETER], env=variables).returncode == 0


@pytest.mark.parametrize("words", ["*i32", "*i16"])
def test_the_kernel_compiles_for_sm_90(words, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from pairing.probe.lanes_kernel import CONSTANTS, lanes_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {"words": words, "sums": "*i32", "length": "i64"} | dict.fromkeys(CONSTANTS, "constexpr")
    compiled = triton.compile(triton.compiler.ASTSource(lanes_kernel, signature, CONSTANTS), GPUTarget("cuda", 90, 32))
    assert "sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]
