"""The checks of single kernels, in this process."""

import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pairing.operators.bound import BoundOperator
from pairing.operators.overrides import KernelOverrides, operators_with_kernels
from pairing.probe.digest import Digests, digest
from pairing.probe.keys import Phase
from pairing.sampling.kept_call import KeptCall
from pairing.sampling.kernel_table import KernelKey, KernelTable
from pairing.sampling.routes import Route
from pairing.sampling.sampler import Sampler
from pairing.sampling.stopwatch import Stopwatch
from pairing.watch.job.correction import Corrector
from tests.support.defective_pairs import ATTENTION, BACKWARD, MM, OPTIMIZER, SILU, SOFTMAX
from tests.support.kernels import Defect, planted

CPU = torch.device("cpu")


@contextmanager
def everything_wrapped(on_call=lambda _, kernel, args, kwargs: kernel(*args, **kwargs)):
    (overrides := KernelOverrides("cpu", on_call)).wrap(list(operators_with_kernels("cpu")))
    try:
        yield
    finally:
        overrides.wrap(())


@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.uint8, torch.bool]),
    shape=st.sampled_from([(), (5,), (2, 3)]),
    number=st.sampled_from([True, 3, 0.1, -2.5, 1e-8, 70000]),
)
@settings(max_examples=25)
def test_a_number_that_stands_for_a_tensor_keeps_its_type_promotion_and_its_bits(dtype, shape, number):
    x = (5 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(dtype)

    def results():
        for function in (
            torch.add,
            torch.mul,
            torch.div,
            torch.remainder,
            torch.fmod,
            torch.xlogy,
            torch.rsub,
            torch.eq,
        ):
            try:
                yield (result := function(x, number)).dtype, digest(result)
            except RuntimeError as error:
                yield str(error).partition("\n")[0]

    plain = list(results())
    with everything_wrapped():
        assert list(results()) == plain


def train(num_steps, after_step=lambda step: None):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(32, 32) / 8) for _ in range(2)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for step in range(num_steps):
        x = F.dropout(F.silu(torch.randn(2, 2, 16, 32) @ weights[0]), 0.1)
        (F.scaled_dot_product_attention(x, x, x) @ weights[1]).softmax(-1).square().sum().backward()
        optimizer.step(), optimizer.zero_grad(), after_step(step)
    return [digest(each.detach()) for each in (*weights, torch.rand(1))]


class Heard:
    def __init__(self):
        self.differences, self.samples = set(), []

    def wants_a_sample(self, is_the_first):
        return is_the_first

    def on_sample(self, sample, whence):
        self.samples.append(sample)

    def on_difference(self, route, call, whence):
        self.differences.add((str(call.operator), route))

    def on_error(self, error):
        raise error


def sampled(num_steps, defect=None):
    sampler = Sampler(CPU, digests := Digests(), Stopwatch(digests), heard := Heard())

    def after_step(step):
        sampler.finish()
        sampler.begin_checks(10) if step else sampler.begin_survey()

    with planted(defect) if defect else nullcontext():
        try:
            return train(num_steps, after_step), sampler, heard
        finally:
            sampler.stand_down()


def test_checks_change_no_bit_and_no_draw_and_reach_every_phase():
    bits, sampler, heard = sampled(8)
    assert bits == train(8) and not heard.differences and 0 < sampler.checkable_share <= 1
    checked = {(str(key.operator), each.phase) for key, each in sampler.table.kernels.items() if each.checks}
    assert checked >= {(MM, Phase.FORWARD), (ATTENTION, Phase.FORWARD), (BACKWARD, Phase.BACKWARD)}
    assert OPTIMIZER in dict(checked) and len(heard.samples) > 8


@pytest.mark.parametrize("op", [MM, SILU, SOFTMAX, ATTENTION, BACKWARD, OPTIMIZER])
@pytest.mark.parametrize(("rate", "route"), [(0.4, Route.REPEAT), (1, Route.SHUFFLE)])
def test_a_lowest_bit_is_noticed_in_just_the_kernel_that_errs(op, rate, route):
    differences = sampled(30 if rate < 1 else 8, Defect(op, rate, "lowest"))[2].differences
    assert (op, route) in differences and {name for name, _ in differences} == {op}


CALLS = [
    lambda x: x @ x.transpose(-1, -2),
    lambda x: torch.addmm(x[0, :, 0], x[0], x[1].T),
    lambda x: x * x[0, :1],
    lambda x: x.log_softmax(1),
    lambda x: x.sum((0, -1)),
    lambda x: x.mean(1, keepdim=True),
    lambda x: F.layer_norm(x, x.shape[-1:], x[0, 0].clone()),
    lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    lambda x: F.conv1d(x, x[:2, :, :1].clone()),
]


@given(st.sampled_from(CALLS), st.tuples(st.integers(2, 5), st.integers(2, 60), st.integers(2, 60)), st.randoms())
@settings(max_examples=40)
def test_rotated_rows_rotate_the_result_and_a_few_rows_give_theirs(function, shape, rng):
    kept = []

    def keep(operator, kernel, args, kwargs):
        kept.append(call := KeptCall(operator, kernel, args, kwargs))
        call.copy_inputs()
        call.result = kernel(*args, **kwargs)
        return call.result

    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with everything_wrapped(keep):
        function(x)
    call = kept[0]
    axes = call.axes(outputs := call.outputs_in(call.result))
    assert axes
    for axis in axes:
        torch.testing.assert_close(call.outputs_in(*call.run(axis))[0], outputs[0].roll(1, axis.outputs[0]))
    sample = call.few_rows(outputs, axes, rng)
    torch.testing.assert_close(BoundOperator.here(sample.description, sample.inputs, CPU).on(CPU)()[0], sample.outputs)


@given(st.lists(st.tuples(st.integers(1, 500), st.floats(1e-5, 1e-2)), min_size=1, max_size=9), st.floats(1e-4, 1e-2))
def test_the_budget_is_spread_over_kernels_and_not_over_calls(kernels, seconds):
    table = KernelTable(random.Random(0))
    for number, (calls, cost) in enumerate(kernels):
        table.note(KernelKey(number, None, None, ()), Phase.FORWARD, calls + 200, cost)
    for _ in range(20):
        table.plan(seconds, lambda _: True)
    turns = [each.turns for each in table.kernels.values()]
    assert max(turns) - min(turns) <= 1 and sum(turns) >= 20


@pytest.mark.parametrize("op", [MM, SOFTMAX, ATTENTION, OPTIMIZER])
def test_under_correction_training_gives_a_healthy_devices_bits(op):
    healthy, corrector = train(10), Corrector(CPU, pytest.fail)
    with planted(Defect(op, rate=0.3)):
        assert train(10) != healthy
        corrector.add(corrector.variants_of(op), lead=16)
        try:
            assert train(10) == healthy and corrector.corrected
        finally:
            corrector._overrides.wrap(())
