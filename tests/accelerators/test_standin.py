"""That the stand-in refuses what a GPU would, and that defects of its own are convicted."""

import os
import subprocess
import sys

import pytest
import torch

from pairing.builtin import operator_round
from pairing.hardware import inventory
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


def test_a_job_is_sized_to_the_devices_that_torch_will_give_it_whatever_nvml_lists(monkeypatch):
    boards = [inventory.Device("cuda", f"GPU-{number}", "A100") for number in range(8)]
    monkeypatch.setattr(inventory, "gpus", lambda: (boards, "580.1"))
    monkeypatch.setattr(inventory, "_gpu_sizes", inventory._gpu_sizes.__wrapped__)
    monkeypatch.setenv("STANDIN_MIB", "8,40,80,16")
    assert (found := inventory.capacity()).gpus == 4 and found.gpu_bytes == 8 << 20
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    assert (found := inventory.capacity()).gpus == 2 and found.gpu_bytes == 40 << 20


def test_the_memory_pass_leaves_room_though_the_other_side_takes_memory_at_the_same_time(monkeypatch):
    monkeypatch.setenv("STANDIN_MIB", "256")
    pattern, theirs, least_free = torch.ones(1 << 18, dtype=torch.int32, device="standin"), [], []
    ask = torch.standin.mem_get_info

    def ask_as_the_other_side_goes_on(device):
        if operator_round._SHARE_LEFT_FREE * ask()[1] < ask()[0] - pattern.nbytes:
            theirs.append(torch.empty_like(pattern))
        least_free.append(ask()[0])
        return ask(device)

    monkeypatch.setattr(torch.standin, "mem_get_info", ask_as_the_other_side_goes_on)
    assert not operator_round._wrong_bits_in_memory(pattern).any()
    assert 32 << 20 < min(least_free) < 48 << 20 and len(theirs) > 50


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["built-in", pytest.param("script", marks=pytest.mark.extended)])
def test_a_defective_gpu_is_convicted_with_a_reproducer(workload, cluster, model, tmp_path):
    index, command = (2, ("--", sys.executable, "-c", SCRIPT)) if workload == "script" else (0, ())
    job = () if command else ("--model", model, "--init", "random", "--seq-len", 8)
    defect = {"STANDIN_DEFECT": f"aten.silu.out {index}"}
    cluster.coordinator(*job, "--steps", 1, "--reruns", 1, "--attribution-budget", "40s")
    exclusive = (
        {} if command else {"STANDIN_EXCLUSIVE": str(tmp_path)}
    )  # The reproducer must then do without a process.
    cluster.worker("reference", *command, env={"STANDIN_HOST": "good"} | exclusive)
    cluster.worker("suspect", *command, env={"STANDIN_HOST": "bad"} | exclusive | defect)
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


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_selftest_passes_on_a_healthy_gpu(tmp_path):
    run = pairing("selftest", "--tp", 1, out=tmp_path / "runs")
    assert run.code == 0 and "always-lowest-bit: faulty" in run.stdout, run.stdout + run.stderr
