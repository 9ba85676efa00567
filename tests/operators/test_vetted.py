"""What lets a vetted operator convict with no witness: healthy kernels repeat, and stay well within their bound."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pairing.operators import repro
from pairing.operators.float64 import exact_outputs, num_beyond
from pairing.operators.vetted import VETTED, VETTED_TYPES, family_of
from tests.support.devices import GPU, NUM_GPUS
from tests.support.operators import calls_in, logged_block

aten = torch.ops.aten
DEVICE = torch.device(GPU, 0) if NUM_GPUS else torch.device("cpu")


def adam(operator):
    def step(x, y, c):
        state = [x.clone()], [y], [0.1 * y], [y * y], [], [torch.full((), 3.0, device=x.device)]
        operator(*state, lr=1e-3, beta1=0.9, beta2=0.95, weight_decay=0.1, eps=1e-8, amsgrad=False, maximize=False)
        return state[0][0]

    return step


def attention(x, y, c):
    query, key = (each[None, :, None].repeat(1, 1, 2, 1).transpose(1, 2) for each in (x, y))
    mask = torch.full((len(x), len(x)), -math.inf, dtype=x.dtype).triu(1) if c < 0 else None
    return aten._scaled_dot_product_flash_attention_for_cpu(query.cpu(), key.cpu(), key.cpu(), attn_mask=mask)[0]


CALLS = {
    "mm": lambda x, y, c: x @ y.T,
    "mm.out": lambda x, y, c: torch.mm(x.T, y, out=x.new_empty(x.shape[1], x.shape[1])),
    "bmm": lambda x, y, c: torch.bmm(x[None], y.T[None]),
    "addmm": lambda x, y, c: torch.addmm(y[:, 0], x, y.T, alpha=c),
    "baddbmm": lambda x, y, c: torch.baddbmm(y[:, 0], x[None], y.T[None], beta=c),
    "_softmax": lambda x, y, c: x.masked_fill(y > y.median(), -math.inf).softmax(-1),
    "_softmax.0": lambda x, y, c: x.softmax(0),
    "_log_softmax": lambda x, y, c: x.log_softmax(-1),
    "_softmax_backward_data": lambda x, y, c: aten._softmax_backward_data(x, y.softmax(-1), -1, x.dtype),
    "_log_softmax_backward_data": lambda x, y, c: aten._log_softmax_backward_data(x, y.log_softmax(-1), -1, x.dtype),
    "sum": lambda x, y, c: x.sum(0),
    "sum.float32": lambda x, y, c: x.sum(-1, dtype=torch.float32),
    "mean": lambda x, y, c: x.mean(-1, keepdim=True),
    "linalg_vector_norm": lambda x, y, c: torch.linalg.vector_norm(x),
    "add": lambda x, y, c: x + c,
    "add.alpha": lambda x, y, c: x.clone().add_(y, alpha=c),
    "sub": lambda x, y, c: x - y,
    "sub.number": lambda x, y, c: x - c,
    "mul": lambda x, y, c: x * c,
    "mul.mixed": lambda x, y, c: x * y.float(),
    "mul.scalar_tensor": lambda x, y, c: x * y[0, 0].float().add(c),
    "div": lambda x, y, c: x / y,
    "div.number": lambda x, y, c: x / c,
    "addcmul": lambda x, y, c: torch.addcmul(x, y, y, value=c),
    "addcdiv": lambda x, y, c: torch.addcdiv(x, x, y, value=c),
    "lerp": lambda x, y, c: x.lerp(y, c),
    "gelu": lambda x, y, c: F.gelu(x, approximate="tanh" if c < 0 else "none"),
    "gelu_backward": lambda x, y, c: aten.gelu_backward(y, x, approximate="tanh" if c < 0 else "none"),
    "native_layer_norm": lambda x, y, c: F.layer_norm(x + c, x.shape[1:], y[0], y[-1]),
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "_fused_adam": adam(aten._fused_adam_),
    "_fused_adamw": adam(aten._fused_adamw_),
}
CALLS |= {name: lambda x, y, c, name=name: getattr(aten, name)(x) for name in ("neg", "exp", "tanh", "sigmoid", "silu")}
CALLS |= {name: lambda x, y, c, name=name: getattr(aten, name)(x.abs()) for name in ("sqrt", "rsqrt", "log")}
CALLS |= {
    f"{name}_backward": lambda x, y, c, name=name: getattr(aten, f"{name}_backward")(y, x)
    for name in ("tanh", "sigmoid", "silu")
}


def test_every_vetted_operator_is_tried():
    assert {name.partition(".")[0] for name in CALLS} == VETTED


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=30)
@given(
    dtype=st.sampled_from(VETTED_TYPES),
    shape=st.tuples(st.sampled_from([1, 7, 33]), st.sampled_from([1, 16, 45, 700])),
    scales=st.tuples(*[st.sampled_from([1e-40, 1e-25, 1e-7, 0.02, 1, 1, 8, 100, 3e4, 1e20, 1e37])] * 2),
    number=st.sampled_from([0.1, -0.3, 1 / 3, 2, -7.77, 1e-9, 1001.0]),
    special=st.sampled_from([None, None, 0.0, math.inf, -math.inf, math.nan]),
    seed=st.integers(0, 99),
)
def test_a_vetted_operator_repeats_and_stays_within_its_bound(name, dtype, shape, scales, number, special, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = (scale * torch.randn(shape, generator=generator) for scale in scales)
    if special is not None:
        x[0, -1] = special
    x, y = (each.to(DEVICE, getattr(torch, dtype)) for each in (x, y))
    calls = calls_in(logged_block(lambda: CALLS[name](x, y, number))[0], DEVICE)
    call = [each for each in calls if family_of(each.description.name) == name.partition(".")[0]][-1]
    with repro.conditions(call.flags, None):
        run = call.on(repro.device_of(call.device_kind, DEVICE))
        first, second = ([each.cpu() for each in run()[0]] for _ in range(2))
    assert all(torch.equal(*map(repro._bits, pair)) for pair in zip(first, second, strict=True))
    assert not num_beyond(exact_outputs(call, first) or {}, first)


@pytest.mark.parametrize("name", CALLS)
def test_its_bound_is_tight_enough_to_show_a_flipped_sign(name):
    x, y = (torch.rand(7, 16, generator=torch.Generator().manual_seed(seed)) + 0.1 for seed in (0, 1))
    calls = calls_in(logged_block(lambda: CALLS[name](x, y, 0.3))[0])
    call = [each for each in calls if family_of(each.description.name) == name.partition(".")[0]][-1]
    (outputs,) = call.on(torch.device("cpu"))()
    assert num_beyond(exact_outputs(call, outputs), [-each for each in outputs], factor=2)
