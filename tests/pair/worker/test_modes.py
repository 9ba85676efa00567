import pytest
import torch
from transformers import AutoModelForCausalLM

from pairing.config.job import Job
from tests.support.memory import run_job
from tests.support.training import NO_TAP, trainer_for

GRID = {"tp": 2, "dp": 2}


def test_noise_to_signal_counts_each_element_once_and_steps_are_independent(tmp_path):
    faults = (
        "site=*norm.weight,phase=gradient,step=1,kind=scale,factor=3,rate=1",
        "site=*,phase=gradient,step=2,kind=scale,factor=1.05,rate=1",
        "site=layers.1.mlp,phase=forward,step=3,rank=2,bit=20",
        "site=norm.weight,phase=update,step=5,rank=1,occurrence=2",
    )
    run = run_job(tmp_path, *faults, mode="param-sync", steps=6, **GRID)
    whole = trainer_for(Job(seq_len=16, batch_size=4)).compute(1, NO_TAP).shards
    norms = torch.cat([gradient for name, gradient in whole.items() if name.endswith("norm.weight")])
    expected = (2 * norms.norm() / torch.cat(list(whole.values())).double().norm()).item()

    steps = run.events("step")[1:]
    noise = [step.noise_to_signal for step in steps]
    assert noise[:2] == pytest.approx([expected, 0.05], rel=1e-3) and 0 < noise[2] < 0.05 and noise[3:] == [0, 0, 0]
    assert run.result["wcnts"] == max(noise)
    assert [sum(tally.tensors for tally in step.mismatched) for step in steps[3:]] == [0, 1, 0]
    first = min((each for each in run.events("mismatch") if each.step == 3), key=lambda each: each.ordinal)
    assert (first.rank, first.site) == (2, "layers.1.mlp")
    assert run.code == 11 and len(run.digests) == 1


@pytest.mark.parametrize(("mode", "figure"), [("param-sync", "wcnts"), ("drift", "drift")])
def test_a_healthy_pair_sends_digests_only(tmp_path, mode, figure):
    run = run_job(tmp_path, dp=2, dtype="bfloat16", mode=mode, steps=8)
    assert (run.code, run.result[figure]) == (0, 0)
    assert run.result["wire_bytes"] < 60 * run.result["compared"]["tensors"]


def test_drift_is_the_distance_between_the_saved_models(tmp_path, llama_folder):
    job = GRID | {"mode": "drift", "model": llama_folder[True], "steps": 7, "drift_every": 3}
    fault = "site=layers.1.mlp,step=2..7,rank=3,kind=scale,factor=2,rate=0.1"
    run = run_job(tmp_path / "run", fault, save_models=tmp_path / "models", **job)
    assert (run.code, run.first) == (11, (2, 3, "forward", "layers.1.mlp"))

    ours, theirs = (
        dict(AutoModelForCausalLM.from_pretrained(tmp_path / "models" / role).named_parameters())
        for role in ("reference", "suspect")
    )

    def distance(part):
        return torch.cat([(ours[name] - theirs[name]).view(-1) for name in ours if part in name]).norm().item()

    assert run.result["drift"] == pytest.approx(distance(""), rel=1e-4) and distance("") > 0
    assert run.result["drift_by_layer"]["layers.0"] == pytest.approx(distance("layers.0."), rel=1e-4)
    assert [step.step for step in run.events("step") if step.drift] == [3, 6, 7]
    assert {event.step for event in run.events("replayed")} == {2}
    assert max(event.step for event in run.events("mismatch")) <= 3


def test_a_suspect_whose_loss_turns_nan_is_a_finding(tmp_path):
    run = run_job(tmp_path, "site=embed,step=2,kind=nan", mode="drift", steps=4)
    suspect = run.result["workers"]["suspect"]
    assert (run.code, run.result["steps"], suspect["losses"][1:], suspect["loss_spikes"]) == (11, 4, [None] * 3, [2])
    assert "not finite at step 4" in run.stdout


def test_fine_tuning_scores_both_models_beside_a_reseeded_one(tmp_path):
    rows = [f"Pick {n}.;Which?;{'zq;aaaa;1' if n % 2 else 'aaaa;xw;0'}" for n in range(16)]
    (tmp_path / "quiz.csv").write_text("\ufeffContext;Question;Answer0;Answer1;Label\n" + "\n".join(rows))
    files = dict.fromkeys(("data", "eval_data"), tmp_path / "quiz.csv")
    job = GRID | files | {"mode": "drift", "task": "multiple-choice", "steps": 6}
    run = run_job(tmp_path / "run", "site=embed,step=2,kind=nan", **job)
    # A model of NaNs picks the first answer.
    assert run.result["scores"] == {
        "questions": 16,
        "accuracy": {"reference": 1, "reseeded": 1, "suspect": 0.5},
        "disagreement": {"reseeded": 0, "suspect": 0.5},
    }


def test_a_soak_stops_both_sides_at_the_same_step(tmp_path):
    run = run_job(tmp_path, duration="1s")
    assert run.code == 0 and len(run.digests) == 1 and 0 < run.result["waiting_share"] < 1
    assert [len(side["losses"]) for side in run.result["workers"].values()] == [run.result["steps"]] * 2


def test_a_fault_in_the_first_pass_of_sam_is_overwritten_before_the_second(tmp_path):
    run = run_job(tmp_path, "site=layers.1.mlp,step=2,kind=nan", mode="param-sync", sam_rho=0.05, steps=2)
    assert (run.code, run.result["wcnts"], len(run.digests)) == (11, 0, 1)
