"""A script's rank that computes on several devices, and sums among three or more GPUs."""

import sys

import pytest
import torch
from torch import nn

from pairing.api import check
from pairing.config.job import Job
from pairing.hardware.environment import identify
from tests.support.commands import pairing
from tests.support.devices import GPU, NUM_GPUS, needs_gpu, needs_standin
from tests.support.memory import run_script
from tests.support.programs import SCRIPTS
from tests.support.training import on_ranks, summed_on_a_gpu

pytestmark = needs_gpu
LAST = torch.device(GPU, max(NUM_GPUS - 1, 0))


def train(_role=None):
    """A transform on the CPU comes first. The model is moved only after that, and ends on another GPU."""
    inputs, transform = torch.linspace(-1, 1, 8).view(2, 4), nn.Softplus()
    batch = transform(inputs)
    first, last = nn.PReLU(device=GPU), nn.LayerNorm(4, device=LAST)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()])
    last(first(batch.to(GPU)).to(LAST)).square().sum().backward()
    optimizer.step()


def test_the_gpus_are_listed_as_tested_and_compared_though_a_cpu_module_ran_first(tmp_path):
    gpus = list(dict.fromkeys(identify(each).id for each in (torch.device(GPU, 0), LAST)))
    for result in (check(train).result, run_script(tmp_path, train).result):
        for worker in result["workers"].values():
            assert worker["devices_tested"] == gpus and "driver" in worker["environment"]


@pytest.mark.parametrize(
    ("site", "device"), [("Softplus", torch.device("cpu")), ("PReLU", torch.device(GPU, 0)), ("LayerNorm", LAST)]
)
def test_the_device_that_computed_the_wrong_tensor_is_named(tmp_path, site, device):
    run = run_script(tmp_path, train, f"site={site}*,phase=forward,bit=22")
    assert (run.code, run.result["culprit"]["device"]) == (11, identify(device).id), run.stdout


@needs_standin
@pytest.mark.slow
def test_gpus_add_their_parts_in_the_order_of_their_ranks():
    """Each rank holds 1, 2²⁴ and −2²⁴ for another element first. In float32 the 1 survives only if it comes last."""
    assert on_ranks(summed_on_a_gpu, Job(dp=3)) == [[0.0], [0.0], [1.0]]


@needs_standin
@pytest.mark.slow
def test_nccl_settings_are_part_of_the_environment_of_a_script_with_three_ranks(tmp_path):
    (tmp_path / "sum.py").write_text("""import os, torch
torch.nn.ReLU()(torch.full((1,), float(os.environ["NCCL_MAX_NCHANNELS"]), device="standin"))""")
    command = "--trace", "trace", "--", sys.executable, SCRIPTS / "forked.py", 3, "{port}", "sum.py"
    runs = [
        pairing(verb, *command, out=tmp_path / verb, cwd=tmp_path, env={"NCCL_MAX_NCHANNELS": channels})
        for verb, channels in (("record", "2"), ("verify", "4"))
    ]
    assert [run.code for run in runs] == [0, 12], runs[1].stdout
    assert "NCCL settings (NCCL_MAX_NCHANNELS=2 against NCCL_MAX_NCHANNELS=4)" in runs[1].result["reason"]
