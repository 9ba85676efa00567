import shutil

import pytest

from tests.support.commands import QUICK, inject, pairing
from tests.support.memory import run_job

FAULT = "site=head,rank=1,step=2..20"
JOB = (*QUICK, "--dp", "2", "--steps", "24", "--checkpoint-every", "5", *inject(FAULT))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("unbroken"), FAULT, dp=2, steps=24, checkpoint_every=5)


def assert_same_outcome(run, unbroken):
    for name in ("verdict", "steps", "compared", "mismatched", "first_divergence", "culprit", "workers", "evidence"):
        assert run.result[name] == unbroken.result[name]
    assert len(run.result["interruptions"]) == 1


def test_a_killed_job_resumes_to_the_same_digest_and_findings(cluster, unbroken, tmp_path):
    cluster.start("run", "run", *JOB, "--out", cluster.out)
    cluster.wait_for_step(8)
    cluster.close()
    with (cluster.out / "events.jsonl").open("a") as events:
        events.write('{"event":"st')
    assert "cannot change" in pairing("run", "--resume", cluster.out, "--seed", "1").stderr

    damaged = shutil.copytree(cluster.out, tmp_path / "damaged")
    for checkpoint in damaged.glob("checkpoints/suspect-rank1-*"):
        checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    refused = pairing("run", "--resume", damaged)
    assert refused.code == 2 and "missing or damaged" in refused.stderr

    assert_same_outcome(pairing("run", "--resume", cluster.out, out=cluster.out), unbroken)
    assert len(list(cluster.out.glob("checkpoints/*"))) == 2 * 4
    assert "has finished" in pairing("run", "--resume", cluster.out).stderr


@pytest.mark.extended
def test_a_pair_restarts_by_itself_after_a_crash(cluster, unbroken):
    cluster.pair(*JOB, "--restarts", "1")
    cluster.wait_for_step(7)
    cluster.ranks("suspect")[0].kill()
    assert_same_outcome(run := cluster.finish(), unbroken)
    assert [warning["kind"] for warning in run.result["warnings"]] == ["same-device", "side-failed"]
    assert cluster.finish("suspect").code == 11
    assert not any("Traceback" in cluster.finish(name).stderr for name in cluster.processes)


@pytest.mark.extended
def test_a_killed_job_under_guard_resumes_to_the_same_digest_and_alarms(cluster, tmp_path):
    guards = [word for name in ("loss-spike", "gradient-scaling", "shadow-replica") for word in ("--guard", name)]
    spikes = (f"site=head,kind=scale,factor=30,rate=1,step={step},persistent=true" for step in (7, 11, 31))
    job = (*QUICK, *guards, "--steps", "60", "--checkpoint-every", "5", *inject(*spikes, "site=head,kind=nan,step=50"))
    cluster.start("train", "train", *job, "--out", cluster.out)
    cluster.wait_for_step(8)
    cluster.close()
    resumed, unbroken = (
        pairing("train", "--resume", cluster.out, out=cluster.out),
        pairing("train", *job, out=tmp_path / "whole"),
    )
    assert (resumed.digests, resumed.result["alarms"]) == (unbroken.digests, unbroken.result["alarms"])
    assert len(resumed.result["interruptions"]) == 1 and unbroken.result["alarms"][-1]["outcome"] == "corruption"
