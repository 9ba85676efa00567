"""That the stand-in refuses what a GPU would, and that defects of its own are convicted."""

import os
import subprocess
import sys

import pytest
import torch

from pairing.hardware.inventory import _sizes_by_torch
from tests.support.commands import pairing
from tests.support.devices import needs_standin, synchronizations

pytestmark = needs_standin
SCRIPT = """
import torch
torch.manual_seed(0)
torch.standin.set_device(2)
layers = torch.nn.Linear(16, 64), torch.nn.Dropout(), torch.nn.SiLU(), torch.nn.Linear(64, 1)
optimizer = torch.optim.AdamW((model := torch.nn.Sequential(*layers).to("standin")).parameters())
for _ in range(3):
    model(torch.randn(8, 16, device="standin")).square().mean().backward()
    optimizer.step()
    assert [torch.standin.has_context(each) for each in range(4)] == [False, False, True, False]
"""


def test_it_refuses_mixed_devices_races_and_waits_in_a_capture():
    ones = torch.ones(2, device="standin")
    for other in (torch.ones(2), torch.ones(2, device="standin:1")):
        with pytest.raises(RuntimeError, match="same device"):
            torch.dot(ones, other)
    with pytest.raises(RuntimeError, match="a race"), torch.standin.stream(torch.standin.Stream()):
        ones.sum()
    with pytest.raises(RuntimeError, match="capturing"), torch.standin.graph(torch.standin.STANDINGraph()):
        ones.sum().item()


def test_a_copy_arrives_only_with_a_wait_and_each_wait_counts():
    ones = torch.ones(2, device="standin")
    with synchronizations() as count:
        copy = ones.to("cpu", non_blocking=True)
        assert (copy.tolist(), count()) == ([85, 85], 0)
        ones.sum().item(), ones.nonzero(), ones.equal(ones), ones.cpu()
        assert (copy.tolist(), count()) == ([1, 1], 4)


def test_gpus_that_nvml_does_not_know_are_counted_by_torch(monkeypatch):
    monkeypatch.setattr("pairing.hardware.inventory.signs_of_accelerators", lambda: ["/dev/accel0"])
    assert _sizes_by_torch.__wrapped__() == [64 << 20] * 4


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["built-in", pytest.param("script", marks=pytest.mark.extended)])
def test_a_defective_gpu_is_convicted_with_a_reproducer(workload, cluster, model):
    index, command = (2, ("--", sys.executable, "-c", SCRIPT)) if workload == "script" else (0, ())
    job = () if command else ("--model", model, "--init", "random", "--seq-len", 8)
    defect = {"STANDIN_DEFECT": f"aten.silu.out {index}"}
    cluster.coordinator(*job, "--steps", 1, "--reruns", 1, "--attribution-budget", "40s")
    cluster.worker("reference", *command, env={"STANDIN_HOST": "good"})
    cluster.worker("suspect", *command, env={"STANDIN_HOST": "bad"} | defect)
    result = (run := cluster.finish()).result
    assert (run.code, result["culprit"]["device"]) == (11, f"GPU-bad-{index}"), run.stdout
    assert result["first_divergence"]["op"] == "aten.silu.default"
    assert {"other-devices", "float64"} <= set(result["attribution"]["evidence"])
    line = [sys.executable, "repro.py", "--runs", "5"]
    ends = [subprocess.run(line, cwd=run.folder / result["reproducer"], env=os.environ | each) for each in (defect, {})]
    assert [each.returncode for each in ends] == [1, 0]


@pytest.mark.slow
def test_a_trace_of_a_script_verifies_and_says_how_it_was_digested(tmp_path):
    command = "--", sys.executable, "-c", SCRIPT
    assert pairing("record", "--trace", tmp_path / "trace", *command, out=tmp_path / "first").code == 0
    run = pairing("verify", "--trace", tmp_path / "trace", *command, out=tmp_path / "again")
    assert run.code == 0 and "digests were taken with tensor operations" in run.stdout
