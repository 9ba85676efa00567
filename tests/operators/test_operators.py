"""One operator at a time: its log, its block, its float64 bound and its reproducer."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from pairing.attribution.reproducer import files_of
from pairing.attribution.requests import BlockInputs, Parcel, Repeat
from pairing.attribution.tester import OperatorTester
from pairing.operators import repro
from pairing.operators.bound import to_safetensors
from pairing.operators.float64 import check_in_float64
from pairing.operators.operator_log import OperatorLog
from pairing.pair.protocol.wire import MAX_FRAME_BYTES, Assembler, in_parts
from pairing.probe.tensors import as_integers
from tests.support.defective_pairs import SILU
from tests.support.kernels import Defect, planted
from tests.support.operators import CPU, calls_in, logged_block


def with_gradient(function):
    def compute(x, weight):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(y := function(x, weight), x, y.detach())[0]

    return compute


def adamw(**options):
    def compute(x, _):
        (weight := x.clone().requires_grad_()).grad = x.flip(0)
        torch.optim.AdamW([weight], **options).step()
        return weight.detach()

    return compute


COMPUTATIONS = {
    "linear": with_gradient(lambda x, w: F.linear(x, w, w[:, 0])),
    "activations": with_gradient(lambda x, _: F.gelu(F.silu(x)).tanh().sigmoid().relu()),
    "softmax": with_gradient(lambda x, _: x.softmax(-1) + x.log_softmax(0) + x.logsumexp(-1, keepdim=True)),
    "norms": with_gradient(lambda x, w: F.layer_norm(x, x.shape[1:], w[0]) * x.square().mean(-1, keepdim=True).rsqrt()),
    "attention": with_gradient(lambda x, _: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)),
    "convolution": with_gradient(
        lambda x, w: F.conv2d(x.expand(1, 2, -1, -1), w[:2, :2].expand(4, 1, 2, 2), w.flatten()[:4], 2, 1, 2, groups=2)
    ),
    "recurrent": with_gradient(lambda x, _: torch.nn.LSTM(x.shape[1], 4, dtype=x.dtype)(x[:2])[0]),
    "loss": with_gradient(lambda x, _: F.cross_entropy(x, torch.arange(len(x)) % x.shape[1])),
    "dropout": with_gradient(lambda x, _: F.dropout(x.T[1:], 0.3)),
    "fused": adamw(fused=True),
    "foreach": adamw(foreach=True),
    "one by one": adamw(foreach=False),
}


@pytest.mark.parametrize("name", COMPUTATIONS)
@settings(max_examples=6)
@given(
    st.integers(2, 40),
    st.integers(2, 300),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.integers(-3, 1),
)
def test_a_block_gives_its_own_bits_again_and_no_healthy_kernel_is_beyond_the_bound(name, rows, width, dtype, power):
    x, weight = (
        torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).mul(8**power).to(dtype)
        for seed in (1, 2)
    )
    runner, result = logged_block(lambda: COMPUTATIONS[name](x, weight))
    with repro.conditions(runner.flags, None):
        *_, last = runner.on(CPU)()
        assert as_integers(result).flatten().sort().values.equal(as_integers(last[0]).flatten().sort().values)
        for call in calls_in(runner):
            (outputs,) = call.on(CPU)()
            checked = check_in_float64(call, outputs, outputs)
            assert not checked or checked[:2] == (0, 0), call.description.name


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("linear", {"addmm", "mm"}),
        ("activations", {"silu", "silu_backward", "gelu", "gelu_backward", "tanh_backward", "sigmoid"}),
        ("softmax", {"_softmax", "_softmax_backward_data", "_log_softmax", "logsumexp"}),
        ("norms", {"native_layer_norm", "native_layer_norm_backward", "mean", "rsqrt"}),
        ("attention", {f"_scaled_dot_product_flash_attention_for_cpu{each}" for each in ("", "_backward")}),
        ("convolution", {"convolution"}),
        ("fused", {"_fused_adamw_"}),
        ("foreach", {"_foreach_lerp_", "_foreach_addcdiv_", "_foreach_sqrt"}),
    ],
)
def test_float64_sees_a_flipped_sign_without_calling_the_kernel_in_question(name, operators):
    x, weight = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0))
    seen = set()
    for call in calls_in(logged_block(lambda: COMPUTATIONS[name](x, weight))[0]):
        (right,), (wrong,) = call.on(CPU)(), call.on(CPU)()
        wrong[0] = wrong[0].contiguous()
        wrong[0].view(-1)[wrong[0].abs().argmax()] *= -1
        with OperatorLog() as log:
            checked = check_in_float64(call, right, wrong)
        if (
            checked
            and checked[:2] == (0, 1)
            and call.description.name
            not in {each.name for each in log.operators if each.inputs and each.inputs[0].dtype == "float32"}
        ):
            seen.add(call.description.name.split(".")[1])
    assert seen >= operators


def test_padding_and_outputs_that_nothing_reads_are_ignored():
    x = torch.arange(24.0).view(4, 6)
    runner, _ = logged_block(lambda: torch.sort(x)[0][:, :4].exp())
    (sort, _) = calls_in(runner)
    assert [tuple(each.shape) for each in sort.on(CPU)()[0]] == [(4, 4)]


@pytest.fixture
def reproducer(tmp_path):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    (call,) = calls_in(logged_block(lambda: F.silu(x))[0])

    def write(**changes):
        description = json.dumps({"call": call.description.model_dump() | changes, "runs": 20, "has_real_inputs": True})
        tensors = to_safetensors("input", call.values), to_safetensors("output", [F.silu(x)])
        for name, content in files_of(description, *tensors).items():
            (tmp_path / name).write_bytes(content)
        return tmp_path

    return write


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "os.system"},
        {"name": "aten.from_file.default"},
        {"name": "aten.__class__.__init__"},
        {"name": "aten.silu.default; print(1)"},
        {"arguments": {"self": {"torch": "load"}}},
        {"arguments": {"self": "__import__('os').abort()"}},
        {"device": "cuda"},
    ],
)
def test_an_operator_and_its_arguments_are_data_that_is_checked(reproducer, changes):
    assert repro.main(["--device", "cpu"], reproducer(**changes)) == 2


def test_a_reproducer_cannot_tell_without_its_tensors_or_where_other_kernels_may_round_otherwise(reproducer, capsys):
    folder = reproducer(environment={"torch": "1.0", "device": "another"})
    assert repro.main([], folder) == 0
    for rate, code in ((1, 2), (0.5, 1)):
        with planted(Defect(SILU, rate, "lowest")):
            assert repro.main([], folder) == code
    (folder / "inputs.safetensors").unlink()
    assert repro.main([], folder) == 2 and "--with-inputs" in capsys.readouterr().err


def test_a_reproducer_accuses_no_device_under_another_kernel_variable_or_without_torch(reproducer):
    folder = reproducer(variables={"MKL_CBWR": "COMPATIBLE"})
    with planted(Defect(SILU, error="lowest")):
        assert repro.main([], folder) == 2
    assert subprocess.run([sys.executable, "-S", "repro.py"], cwd=folder).returncode == 2


@pytest.mark.parametrize(("given", "exit_code"), [({}, 1), ({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, 2)])
def test_a_reproducer_takes_the_stored_workspace_and_accuses_no_device_under_another(reproducer, given, exit_code):
    folder = reproducer(variables={"CUBLAS_WORKSPACE_CONFIG": ":16:8"})
    variables = {name: value for name, value in os.environ.items() if name != "CUBLAS_WORKSPACE_CONFIG"}
    variables |= Defect(SILU, error="lowest").environment() | given
    assert subprocess.run([sys.executable, "repro.py"], cwd=folder, env=variables).returncode == exit_code


def test_only_kernels_that_check_their_sizes_get_smaller_inputs_and_random_ones_keep_no_real_value():
    x, ids = torch.randn(2, 64), torch.tensor([17, 4242, 31337])
    layer = calls_in(logged_block(lambda: torch.nn.LSTM(64, 8)(x)[0])[0])[-1]
    with pytest.raises(ValueError, match="other sizes"):
        layer.shrunk(16)
    (call,) = calls_in(logged_block(lambda: ids + 1)[0])
    assert not set(call.randomized().values[0].tolist()) & set(ids.tolist())


def test_an_operator_with_no_deterministic_algorithm_is_refused():
    runner, _ = logged_block(lambda: torch.zeros(4).put_(torch.tensor([1, 1]), torch.ones(2)))
    tester = OperatorTester(CPU, capture=None)
    tester.answer(BlockInputs(block=runner.block, tensors=save({str(k): each for k, each in runner.inputs.items()})))
    assert tester.answer(Repeat(runs=1, seconds=1)).refused_by == "put_"


@settings(max_examples=10)
@given(st.integers(0, 3 << 20))
def test_a_request_of_any_size_crosses_in_frames_that_fit(size):
    runner, _ = logged_block(lambda: torch.ones(2).exp())
    sent, assembler = BlockInputs(block=runner.block, tensors=bytes(range(256)) * (size >> 8)), Assembler()
    messages = list(in_parts(sent))
    *none, arrived = [assembler.add(each.part) for each in messages]
    assert not any(none) and arrived == sent and max(each.ByteSize() for each in messages) < MAX_FRAME_BYTES // 2
    with pytest.raises(ValueError, match="no request"):
        Parcel.unpack(b"Path {}", b"")
