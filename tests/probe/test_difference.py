import math
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pairing.probe.difference import TensorDiff


def test_bits_are_compared_and_awkward_elements_stay_out_of_the_severity():
    reference = torch.tensor([math.nan, 0.0, 0.0, 2.0, 4.0, 1.0, 7.0])
    suspect = torch.tensor([math.nan, -0.0, 5.0, 3.0, 0.0, math.inf, 7.0])
    found = TensorDiff.between(reference, suspect).describe()
    assert (found["elements"], found["from_zero"], found["non_finite"], found["zeroed"]) == (5, 2, 1, 1)
    assert found["severity"] == pytest.approx((1 / 2 + 4 / 4) / 2)


@given(st.floats(width=32, min_value=1, max_value=1.5), st.integers(0, 31))
def test_a_flip_is_reported_by_bit_and_direction(value, bit):
    (bits,) = struct.unpack("I", struct.pack("f", value))
    suspect = torch.frombuffer(bytearray(struct.pack("I", bits ^ 1 << bit)), dtype=torch.float32)
    comparison = TensorDiff.between(torch.tensor([value]), suspect)
    found, only = comparison.describe(), [int(each == bit) for each in range(32)]
    expected = ([0] * 32, only) if bits >> bit & 1 else (only, [0] * 32)
    assert (found["bits_set"], found["bits_cleared"]) == expected
    assert comparison.sample()["suspect_bits"].tolist() == [bits ^ 1 << bit]


@pytest.mark.parametrize(
    ("positions", "period"), [([3 + 8 * n for n in (0, 2, 3, 7, 9, 10, 15, 20)], 8), ([4, 12], None), (range(9), None)]
)
def test_a_period_needs_enough_positions(positions, period):
    suspect = torch.ones(200)
    suspect[list(positions)] = 2
    assert TensorDiff.between(torch.ones(200), suspect).describe()["period"] == period


@pytest.mark.parametrize(
    ("shape", "step", "period"), [((32, 352), 352, None), ((4, 8, 352), 704, None), ((32, 352), 16, 16)]
)
def test_a_wrong_column_is_no_period(shape, step, period):
    suspect = torch.ones(shape)
    suspect.view(-1)[5::step] = 2
    assert TensorDiff.between(torch.ones(shape), suspect).describe()["period"] == period


@given(st.integers(0, 99), st.sampled_from([0.001, 0.5, 1]), st.integers(1, 70_000), st.booleans(), st.booleans())
def test_parts_add_up_to_the_whole(seed, share, cut, has_zeros, is_described):
    generator = torch.Generator().manual_seed(seed)
    right = torch.randn(70_001, generator=generator) * (torch.arange(70_001) % 9 >= has_zeros)
    wrong = right + (differs := torch.rand(70_001, generator=generator) < share) * 0.25
    wrong, diff = wrong.where(differs, right), TensorDiff(right, is_described=is_described)
    diff.add(0, right[:cut], wrong[:cut]), diff.add(cut, right[cut:], wrong[cut:])
    error = (wrong.double() - right).abs()
    assert (diff.elements, diff.squared_error) == (differs.sum(), pytest.approx(error.square().sum().item()))
    assert diff.severity() == pytest.approx((error / right.abs())[differs & (right != 0)].mean().item())
    assert not is_described or diff.sample()["positions"].tolist() == differs.nonzero()[:64, 0].tolist()
