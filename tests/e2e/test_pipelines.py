import sys

import pytest

from tests.support.commands import BRIEF, inject, pairing
from tests.support.programs import ROOT, SCRIPTS


def ranks(number, *script):
    return "--", sys.executable, SCRIPTS / "forked.py", number, "{port}", *(script or [ROOT / "examples/three_d.py"])


def ranks_that_differ(run):
    return {tally.rank for step in run.events("step") for tally in step.mismatched}


@pytest.mark.extended
def test_a_pipeline_repeats_with_no_warning_and_its_loss_is_the_last_stages(tmp_path):
    run = pairing("check", *ranks(4), "--tp", "2", "--schedule", "gpipe", out=tmp_path / "run", cwd=tmp_path)
    assert (run.code, run.result["warnings"], run.result["steps"]) == (0, [], 3), run.stdout
    # Four micro-batches, of the difference between two standard normals and a little more.
    assert 4 * 1.5 < run.result["workers"]["suspect"]["losses"][0] < 4 * 3


@pytest.mark.extended
def test_in_lock_step_a_fault_stays_within_its_stage_under_all_three_kinds_of_parallelism(tmp_path):
    faults = inject("site=1.act,step=2,rank=1,bit=30", "site=*.input,phase=backward,step=3,rank=6,bit=30")
    command = (*ranks(8), "--tp", "2", "--dp", "2")
    run = pairing("run", "--max-replays", "0", *faults, *command, out=tmp_path / "run", cwd=tmp_path)
    assert (run.first, ranks_that_differ(run), len(run.digests)) == ((2, 1, "forward", "1.act"), {1, 6}, 1), run.stdout


@pytest.mark.parametrize(
    ("mode", "fault", "rank"),
    [
        pytest.param("param-sync", "site=1.down,rank=0", 0, marks=pytest.mark.extended),
        ("drift", "site=*.input,phase=backward,rank=1", 1),
    ],
)
def test_the_stage_that_erred_is_blamed_though_the_other_differs_too(tmp_path, mode, fault, rank):
    flags = ("--mode", mode, "--reruns", "1", *BRIEF, *inject(f"{fault},step=2,bit=30"))
    run = pairing("run", *flags, *ranks(2), out=tmp_path / "run", cwd=tmp_path)
    assert (run.code, run.first[1], run.result["culprit"]["rank"], ranks_that_differ(run)) == (
        11,
        rank,
        rank,
        {0, 1},
    ), run.stdout


@pytest.mark.parametrize("posted", ["early", pytest.param("in-place", marks=pytest.mark.extended)])
def test_a_rank_that_only_received_a_wrong_value_is_not_named(tmp_path, posted):
    run = pairing(
        "run", "--reruns", "1", *BRIEF, *ranks(2, SCRIPTS / "ring.py", posted), out=tmp_path / "r", cwd=tmp_path
    )
    assert (run.code, run.first, run.result["culprit"]["rank"]) == (11, (1, 0, "forward", "2"), None), run.stdout


def test_a_rank_that_never_comes_to_its_first_probe_is_named_at_the_timeout(tmp_path):
    code = "import os, time, torch\ntime.sleep(999 * int(os.environ['RANK']))\ntorch.nn.ReLU()(torch.ones(1))"
    (tmp_path / "stuck.py").write_text(code)
    run = pairing("run", "--timeout", "5s", *ranks(2, "stuck.py"), out=tmp_path / "run", cwd=tmp_path)
    assert run.code == 13 and "has not come to its first probe" in run.result["reason"]


def test_replicas_that_drift_apart_are_warned_of_and_shards_are_not(tmp_path):
    (tmp_path / "bypass.py").write_text("""import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
expert, model = torch.nn.Linear(4, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD([*expert.parameters(), *model.parameters()])
for step in (1, 2, 3):
    (model if step == 1 else model.module)(expert(torch.ones(4) * dist.get_rank())).sum().backward()
    optimizer.step()""")
    run = pairing("record", "--trace", "t", *ranks(2, "bypass.py"), out=tmp_path / "run", cwd=tmp_path)
    (warning,) = run.result["warnings"]
    assert warning["kind"] == "replicas-differ" and "Linear#2.weight, but it differs after step 2" in warning["detail"]
