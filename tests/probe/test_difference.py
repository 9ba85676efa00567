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
    found = TensorDiff(reference, suspect).describe()
    assert (found["elements"], found["from_zero"], found["non_finite"], found["zeroed"]) == (5, 2, 1, 1)
    assert found["severity"] == pytest.approx((1 / 2 + 4 / 4) / 2)


@given(st.floats(width=32, min_value=1, max_value=1.5), st.integers(0, 31))
def test_a_flip_is_reported_by_bit_and_direction(value, bit):
    (bits,) = struct.unpack("I", struct.pack("f", value))
    suspect = torch.frombuffer(bytearray(struct.pack("I", bits ^ 1 << bit)), dtype=torch.float32)
    comparison = TensorDiff(torch.tensor([value]), suspect)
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
    assert TensorDiff(torch.ones(200), suspect).describe()["period"] == period


@pytest.mark.parametrize(
    ("shape", "step", "period"), [((32, 352), 352, None), ((4, 8, 352), 704, None), ((32, 352), 16, 16)]
)
def test_a_wrong_column_is_no_period(shape, step, period):
    suspect = torch.ones(shape)
    suspect.view(-1)[5::step] = 2
    assert TensorDiff(torch.ones(shape), suspect).describe()["period"] == period
