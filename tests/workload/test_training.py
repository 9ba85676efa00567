import pytest
import torch

from pairing.config.job import Job
from pairing.workload.mesh import Mesh
from tests.support.training import on_ranks, train_and_measure, train_job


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_seed_fixes_every_bit_and_the_loss_falls(dtype):
    (first, losses), (again, _), (other, _) = (
        train_job(Job(steps=12, seq_len=16, dtype=dtype, seed=seed)) for seed in (0, 0, 1)
    )
    for name, master in first.optimizer.masters.items():
        assert master.dtype == torch.float32 and first.model.weights[name].dtype == getattr(torch, dtype)
        assert master.equal(again.optimizer.masters[name]) and not master.equal(other.optimizer.masters[name])
    assert losses[-1] < losses[0] - 1
