import math

import numpy as np
import pytest
import torch

from pairing.probe.injector import Injector
from pairing.probe.keys import Phase, ProbeKey

KEY = ProbeKey(1, 0, Phase.FORWARD, "x", 0, 0)


def injector(spec, seed=0):
    return Injector([f"site=x,{spec}"], seed)


def wrong(tensor):
    return (tensor.reshape(-1) != 1).nonzero().view(-1).tolist()


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ("bit=31", -1),
        ("bit=22", 1.5),
        ("kind=zero", 0),
        ("kind=scale,factor=3", 3),
        ("kind=inf", math.inf),
        ("kind=nan", math.nan),
    ],
)
def test_each_kind_writes_its_value_into_a_copy_with_the_same_strides(spec, value):
    ones = torch.ones(5, 7).t()
    struck = injector(f"{spec},elements=3")(KEY, ones)
    np.testing.assert_equal(struck[struck != 1].tolist(), [value] * 3)
    assert not wrong(ones) and struck.stride() == ones.stride()


@pytest.mark.parametrize(("dtype", "integer"), [(torch.bfloat16, torch.int16), (torch.float32, torch.int32)])
def test_random_bits_are_distinct_and_reach_every_position(dtype, integer):
    flipped = injector("bits=4,rate=1")(KEY, torch.zeros(500, dtype=dtype)).view(integer).numpy()
    bits = np.unpackbits(flipped.view(np.uint8)).reshape(500, -1)
    assert (bits.sum(1) == 4).all() and bits.any(0).all()


def test_a_rate_is_never_rounded():
    strike = injector("kind=zero,rate=0.002")
    count = sum(len(wrong(strike(KEY._replace(step=step), torch.ones(50)))) for step in range(2000))
    assert 150 < count < 250


def test_a_stride_keeps_to_one_lane():
    positions = wrong(injector("kind=zero,rate=0.5,stride=8")(KEY, torch.ones(800)))
    assert len(positions) > 30 and len({position % 8 for position in positions}) == 1


def test_attempts():
    def attempts(spec, seed=0):
        strike = injector(f"kind=zero,{spec}", seed)
        return [tuple(wrong(strike(KEY, torch.ones(10_000)))) for _ in range(40)]

    transient = attempts("")
    assert transient[0] and not any(transient[1:])
    assert set(attempts("persistent=true")) == {transient[0]} != set(attempts("persistent=true", seed=1))
    flaky = [struck for struck in attempts("probability=0.5") if struck]
    assert 10 < len(set(flaky)) <= len(flaky) < 30
