import torch
from hypothesis import given
from hypothesis import strategies as st

from pairing.diff.honest import Honest
from pairing.diff.patterns import is_reordered
from pairing.diff.precision import Declared, Precision, rounded
from pairing.diff.ratio import Allowance

SEEDS = st.integers(0, 2**31)


def allowance_of_a_product(a, b, dtype):
    precision, errors = Precision.between(Declared(), Declared(), ()), []
    truth = a.double() @ b.double()
    for is_plain in (False, True):
        (honest := Honest(precision, is_plain=is_plain)).dtype = dtype
        errors.append(honest.run_one(torch.ops.aten.mm.default, a.double(), b.double()) - truth)
    return Allowance(truth, errors, dtype)


@given(SEEDS, st.sampled_from([8, 256, 8192]), st.sampled_from([0, 1]), st.sampled_from([1e-6, 1, 1e6]))
def test_a_sum_in_any_order_is_rounding(seed, terms, mean, scale):
    generator = torch.Generator().manual_seed(seed)
    a, b = ((torch.randn(shape, generator=generator) + mean) * scale for shape in ((12, terms), (terms, 12)))
    allowance = allowance_of_a_product(a, b, torch.float32)
    products = (a[:, :, None] * b).numpy()
    one_by_one = torch.from_numpy(products.cumsum(1, dtype=products.dtype)[:, -1])
    for result in (a @ b, a.flip(1) @ b.flip(0), one_by_one):
        assert allowance.ratio(result.double()) < 3


@given(SEEDS)
def test_in_bfloat16_a_wrong_scale_and_one_wrong_row_stand_out_though_the_rms_hides_them(seed):
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randn(shape, generator=generator).bfloat16() for shape in ((1024, 16), (16, 256)))
    allowance = allowance_of_a_product(a, b, torch.bfloat16)
    one_row = allowance.truth.clone()
    one_row[7] *= 1.2
    assert allowance.ratio((a @ b).double()) < 3
    for wrong in (allowance.truth * 1.002, one_row):
        wrong = rounded(wrong, torch.bfloat16)
        assert (wrong - allowance.truth).square().mean().sqrt() < 10 * allowance.noise
        assert allowance.ratio(wrong) > 10


def test_a_result_that_cancels_to_nothing_is_not_judged_by_its_own_size():
    a = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    a, b = torch.cat([a, -a], 1), torch.ones(128, 16)
    assert (a @ b).abs().max() > 0 and allowance_of_a_product(a, b, torch.float32).ratio((a @ b).double()) < 3


@given(SEEDS)
def test_only_a_tensor_with_the_very_same_values_counts_as_reordered(seed):
    generator, noise = torch.Generator().manual_seed(seed), 1e-4
    values, fresh = torch.randn(2, 4096, 64, generator=generator, dtype=torch.float64)
    assert is_reordered(values, values.flip(0) + noise * fresh, noise)
    assert not is_reordered(values, values + 5 * noise * fresh, noise) and not is_reordered(values, fresh, noise)
