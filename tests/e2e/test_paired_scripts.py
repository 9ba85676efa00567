import subprocess
import sys

import pytest
import torch

from tests.support.commands import BRIEF, inject, pairing
from tests.support.programs import ROOT, SCRIPTS


def pair(folder, *arguments):
    return pairing("run", "--reruns", "2", *BRIEF, *arguments, out=folder / "run", cwd=folder)


@pytest.mark.smoke
def test_a_passing_fault_is_convicted_by_real_reruns(tmp_path):
    run = pair(tmp_path, *inject("site=Linear,kind=nan"), "--", sys.executable, SCRIPTS / "flawed.py")
    assert (run.code, run.result["culprit"]["role"]) == (11, "suspect") and "2 times" in run.result["reason"]
    assert run.result["covered"]["parameters"] == 2


@pytest.mark.extended
def test_ddp_in_param_sync(tmp_path):
    torchrun = ("--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", "{port}")
    fault = inject("site=*,phase=reduced,step=2,kind=scale,factor=1.05,rate=1")
    run = pair(
        tmp_path, "--mode", "param-sync", "--max-replays", "0", *fault, *torchrun, ROOT / "examples/distributed.py"
    )
    assert (run.code, run.result["steps"], len(run.digests)) == (10, 5, 1)
    assert run.result["wcnts"] == pytest.approx(0.05, rel=1e-4) and run.result["covered"]["ranks"] == 2


def test_a_stale_checkpoint_on_one_side_accuses_nobody(cluster, tmp_path):
    cluster.coordinator(*BRIEF, "--reruns", "1", "--preset", "soak")
    for role, bias in (("reference", None), ("suspect", 7.0)):
        (tmp_path / role).mkdir()
        if bias:
            torch.save({"weight": torch.ones(8, 8), "bias": torch.full((8,), bias)}, tmp_path / role / "state.pt")
        cluster.worker(role, "--", sys.executable, SCRIPTS / "flawed.py", "leftover", cwd=tmp_path / role)
    run = cluster.finish()
    assert run.code == 10 and "nobody is accused" in run.result["reason"]


def test_a_fault_that_meets_no_probe_lists_the_sites(tmp_path):
    run = pair(tmp_path, *inject("site=nowhere"), "--", sys.executable, SCRIPTS / "flawed.py")
    assert run.code == 2 and "sites include weight, bias, Linear" in run.stderr


@pytest.mark.extended
@pytest.mark.parametrize(("habit", "code"), [("eager", 11), ("compiled", 10)])
def test_following_a_scripts_operators_changes_neither_its_graphs_nor_its_bits(tmp_path, habit, code):
    """A passing fault is convicted where they could be followed."""
    command = sys.executable, SCRIPTS / "features.py", habit
    run = pair(tmp_path, *inject("site=LSTM,step=3,kind=nan"), "--", *command)
    assert (run.code, run.first, run.result["steps"]) == (code, (3, 0, "forward", "LSTM"), 3), run.stdout
    assert subprocess.check_output(command, text=True) in (run.folder / "logs/reference.log").read_text()
