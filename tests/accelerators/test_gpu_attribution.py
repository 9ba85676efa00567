"""Tests of one operator on a GPU: which kernels it launches, and the conditions that it runs under."""

import pytest
import torch

from pairing.hardware.gpus import kernels_launched_by
from pairing.operators import repro
from pairing.probe.injector import FaultyKernels
from tests.support.commands import pairing
from tests.support.devices import GPU, needs_gpu

pytestmark = needs_gpu
DEVICE = torch.device(GPU, 0)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_planted_fault_launches_no_kernel_of_its_own(is_transposed):
    values = torch.arange(12.0, device=DEVICE).view(3, 4)
    values = values.t() if is_transposed else values
    with repro.conditions({}, None):
        healthy = kernels_launched_by(values.neg, DEVICE)
        with FaultyKernels(["op=aten.neg.default,bit=0"], seed=0, rank=0) as faulty:
            assert kernels_launched_by(values.neg, DEVICE) == healthy
    assert healthy and healthy != kernels_launched_by(values.exp, DEVICE) and not faulty.idle


def test_a_matmul_is_run_again_though_the_job_set_no_cublas_workspace(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    call = {"generator": "", "writes": [], "arguments": {"self": {"tensor": 0}, "mat2": {"tensor": 0}}}
    with repro.conditions({}, None):
        (product,) = repro.run_operator(call, torch.ops.aten.mm.default, [torch.ones(2, 2, device=DEVICE)], DEVICE)
        assert torch.get_deterministic_debug_mode() == 2
    assert product.tolist() == [[2, 2], [2, 2]]


@pytest.mark.slow
def test_a_fault_that_only_repetition_shows_is_convicted(model, tmp_path):
    """float64 cannot see the lowest bit, and all other evidence needs the sides to launch the same kernels."""
    job = "--model", model, "--init", "random", "--seq-len", 8, "--steps", 1, "--attribution-budget", "20s"
    run = pairing("run", *job, "--inject", "op=aten.mm.default,bit=0,probability=0.5", out=tmp_path)
    kernels = run.events("attribution")[-1].kernels
    assert run.code == 11 and "repetition" in run.result["attribution"]["evidence"], run.stdout
    assert kernels["suspect"] == kernels["reference"] != ()
