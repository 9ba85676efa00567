import pytest
import torch

from pairing.builtin.mesh import Mesh
from pairing.config.job import Job
from pairing.store.kinds import RunKind
from tests.support.memory import run_job
from tests.support.training import NO_TAP, on_ranks, train_and_measure, train_job, trainer_for


@pytest.mark.parametrize(
    ("tp", "dp", "micro_batches", "tied"),
    [(1, 1, 3, False), (2, 1, 1, True), (1, 3, 2, False), (2, 2, 1, False), (4, 1, 2, True)],
)
def test_every_layout_trains_like_one_process(llama_folder, tp, dp, micro_batches, tied):
    common = {"model": llama_folder[tied], "steps": 4, "seq_len": 16, "lr": 1e-3}
    alone = train_and_measure(Job(batch_size=12, **common), Mesh())
    job = Job(tp=tp, dp=dp, micro_batches=micro_batches, batch_size=12 // dp // micro_batches, **common)
    ranks = on_ranks(train_and_measure, job)

    losses = [sum(shares) for shares in zip(*(rank["losses"] for rank in ranks), strict=True)]
    assert losses == pytest.approx(alone["losses"], rel=1e-5)
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], alone["weights"], atol=5e-5, rtol=0)
        assert rank["held"] == pytest.approx(alone["held"] / tp, rel=0.03)
        assert rank["owned"] == pytest.approx(rank["held"] / dp, rel=0.03)
        assert rank["stream_lengths"] == {16 // tp}


def test_the_stability_options_train_alike_in_every_layout_and_repeat(llama_folder):
    common = {
        "model": llama_folder[True],
        "steps": 3,
        "seq_len": 16,
        "sam_rho": 0.05,
        "z_loss": 0.01,
        "seq_len_warmup": 2,
    }
    alone = train_and_measure(Job(batch_size=4, **common), Mesh())
    first, again = (on_ranks(train_and_measure, Job(tp=2, dp=2, batch_size=2, **common))[0] for _ in range(2))
    torch.testing.assert_close(first["weights"], alone["weights"], atol=1e-5, rtol=0)
    torch.testing.assert_close(first["weights"], again["weights"], atol=0, rtol=0)
    assert first["stream_lengths"] == {4, 8}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_seed_fixes_every_bit_and_the_loss_falls(dtype):
    (first, losses), (again, _), (other, _) = (
        train_job(Job(steps=12, seq_len=16, dtype=dtype, seed=seed)) for seed in (0, 0, 1)
    )
    for name, master in first.optimizer.masters.items():
        assert master.dtype == torch.float32 and first.model.weights[name].dtype == getattr(torch, dtype)
        assert master.equal(again.optimizer.masters[name]) and not master.equal(other.optimizer.masters[name])
    assert losses[-1] < losses[0] - 1


def test_float16_keeps_small_gradients_and_survives_an_overflow(monkeypatch):
    def gradient(dtype):
        return trainer_for(Job(seq_len=64, dtype=dtype)).compute(1, NO_TAP).shards["layers.3.attention.query.weight"]

    right, scaled = gradient("float32"), gradient("float16")
    monkeypatch.setattr("pairing.builtin.trainer.FLOAT16_LOSS_SCALE", 1.0)
    assert (scaled - right).norm() < min(right.norm() / 100, (gradient("float16") - right).norm() / 2)
    monkeypatch.setattr("pairing.builtin.trainer.FLOAT16_LOSS_SCALE", 2.0**30)
    trainer, _ = train_job(Job(steps=2, seq_len=16, dtype="float16"))
    assert all(each.isfinite().all() for each in trainer.state().values())


def test_float16_is_overwritten_like_any_other_type_and_raises_no_false_alarm(tmp_path):
    run = run_job(
        tmp_path / "pair", "site=layers.1.mlp,step=2,bit=13", dtype="float16", mode="param-sync", dp=2, steps=3
    )
    guarded = run_job(tmp_path / "alone", kind=RunKind.TRAIN, dtype="float16", guard=["abft"], dp=2, steps=3)
    assert (run.code, guarded.code, run.digests) == (11, 0, guarded.digests) and not guarded.events("alarm")
