import pytest

from tests.support.commands import BRIEF, inject, pairing
from tests.support.devices import GPU, NUM_GPUS, needs_gpu, needs_xla

pytestmark = pytest.mark.timeout(900)
ONE_BIT = inject("site=layers.0.mlp,step=3,rank=0,bit=6")


@pytest.fixture(params=[pytest.param("xla", marks=needs_xla), pytest.param("auto", marks=needs_gpu)])
def job(request, model):
    return "--device", request.param, "--model", model, "--init", "random", "--seq-len", "8", "--steps", "6", *BRIEF


def assert_placed_and_blamed(run):
    assert (run.code, run.first, run.result["culprit"]["role"]) == (11, (3, 0, "forward", "layers.0.mlp"), "suspect")


def test_a_healthy_pair_matches(job, tmp_path):
    run = pairing("run", *job, out=tmp_path)
    assert run.code == 0 and {each.device.kind for each in run.events("joined")} == {job[1].replace("auto", GPU)}


def test_lock_step_isolates_a_one_bit_fault(job, tmp_path):
    grid = ("--tp", "2", "--dp", "2") if "xla" in job else ("--tp", "2") * (NUM_GPUS > 1)
    run = pairing("run", *job, *grid, *ONE_BIT, out=tmp_path)
    assert_placed_and_blamed(run)
    assert run.result["mismatched"] == {"tensors": 1, "elements": 1} and len(run.digests) == 1


@pytest.mark.extended
def test_param_sync_mends_a_wrong_gradient_and_a_wrong_update(job, tmp_path):
    job = (*job, "--mode", "param-sync", "--dtype", "bfloat16")
    wrong_update = inject("site=head.weight,phase=update,step=4,kind=scale,factor=2,rate=1")
    run = pairing("run", *job, *ONE_BIT, *wrong_update, out=tmp_path / "pair")
    assert_placed_and_blamed(run)
    assert [sum(tally.tensors for tally in step.mismatched) for step in run.events("step")[4:]] == [1, 0, 0]
    assert run.digests == pairing("train", *job, out=tmp_path / "alone").digests


@pytest.mark.extended
def test_drift_places_a_one_bit_fault(job, tmp_path):
    high_bit = inject("site=layers.0.mlp,step=3,rank=0,bit=22")  # A low one may be rounded away before the weights.
    run = pairing("run", *job, "--mode", "drift", *high_bit, out=tmp_path)
    assert_placed_and_blamed(run)
    assert run.result["drift"] > 0 and len(run.digests) == 2


@pytest.mark.skipif(NUM_GPUS < 3, reason="needs three GPUs, or the stand-in")
def test_the_gpus_of_one_host_vote_and_the_bad_one_is_named(model, tmp_path):
    job = ("--model", model, "--init", "random", "--seq-len", "8", "--rounds", "4", "--mode", "param-sync", *BRIEF)
    fault = inject("site=layers.0.mlp,step=4,bit=6,node=1")
    run = pairing("sweep", *job, *fault, out=tmp_path, env={"CUDA_VISIBLE_DEVICES": "0,1,2"})
    bad, *others = run.result["nodes"]
    assert (run.code, bad["name"], [each["verdict"] for each in others]) == (11, "GPU 1", ["match"] * 2), run.stdout
    assert [bad["culprit"]["device"]] == bad["devices"] != others[0]["devices"]


@pytest.mark.skipif(GPU != "cuda" or not NUM_GPUS, reason="TF32 and the pass over a GPU's memory need a real one")
def test_rounds_of_every_type_match(model, tmp_path):
    run = pairing("run", "--model", model, "--init", "random", "--seq-len", "8", "--rounds", "4", out=tmp_path)
    assert run.code == 0 and "float64" in run.result["rounds_covered"], run.stdout
