"""A watch on a GPU: its synchronizations, its graphs, and a tester that has to share the device with the job."""

import subprocess
import sys

import pytest

from tests.support.commands import pairing
from tests.support.devices import GPU, needs_gpu, needs_standin
from tests.support.watching import LIFTED, job

pytestmark = [needs_gpu, pytest.mark.slow]
COUNTS_ITS_WAITS = f"""
import warnings, torch
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
gpu, x = torch.{GPU}, torch.randn(8, 16).to("{GPU}")
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.SiLU(), torch.nn.Linear(16, 16)).to("{GPU}")
optimizer, most = torch.optim.SGD(model.parameters(), 0.01), 0
gpu.set_sync_debug_mode("warn")
for step in range(30):
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        checkpoint(model, x, use_reentrant=False).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    most = max(most, len(waits)) if step else 0
    if step == 20:
        with gpu.graph(graph := getattr(gpu, "{GPU.upper()}Graph")()):
            y = (x @ x.T).tanh()
        graph.replay()
print(most, y.sum().item(), model[0].weight.sum().item())
"""


def test_a_step_has_at_most_one_more_synchronization_and_the_same_bits(tmp_path):
    command = sys.executable, "-c", COUNTS_ITS_WAITS
    run = pairing("watch", *LIFTED, "--", *command, out=tmp_path / "run")
    (waits, *values), (plain_waits, *plain) = run.stdout.split(), subprocess.check_output(command, text=True).split()
    assert (int(waits) - int(plain_waits), values) == (1, plain) and run.result["watched"], run.stderr
    assert (
        all(run.result["checks"][each]["runs"] for each in ("repeat", "reroute", "recompute"))
        and not run.result["hits"]
    )


@needs_standin
@pytest.mark.extended
@pytest.mark.parametrize("obstacle", ["none", "full", "exclusive"])
def test_a_hit_on_a_gpu_with_no_room_for_a_tester_is_tested_once_the_job_has_ended(tmp_path, obstacle):
    variables = {"DEVICE": GPU, "STANDIN_DEFECT": "aten.silu.out 0", "STANDIN_HOST": "a", "PAUSE": "0.5"}
    variables |= {"STANDIN_MIB": "64,64,64,64" if obstacle == "full" else "8000,8000,8000,8000"}
    variables |= {"STANDIN_EXCLUSIVE": str(tmp_path)} if obstacle == "exclusive" else {}
    run = pairing("watch", *LIFTED, "--", *job(25, "unfused"), out=tmp_path / "run", env=variables)
    assert (run.code, run.result["first_divergence"]["op"]) == (10, "aten.silu.default"), run.stderr
    assert bool(run.events("deferred")) == (obstacle != "none") and run.result["reproducer"]
