import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pairing.builtin.checkpoint import Checkpoints
from pairing.builtin.shadow import guarded_stepper
from pairing.config.job import Job
from pairing.guards.anomalies import best_power
from pairing.guards.redundancy import fails_checksum
from pairing.guards.stepper import GUARDS, MAX_ATTEMPTS
from pairing.probe.digest import digest_of_all
from pairing.probe.injector import Injector
from pairing.probe.loop import train
from pairing.store.kinds import RunKind
from tests.support.memory import run_job
from tests.support.training import NO_TAP, train_job, trainer_for

JOB = Job(steps=22, seq_len=16, batch_size=2)


def guarded(guards, *specs):
    trainer = trainer_for(JOB)
    alarms = alarms_of(guards, Injector(specs, seed=0), trainer, JOB.steps)
    return digest_of_all(trainer.state().values()), alarms


def alarms_of(guards, tap, trainer, num_steps=1):
    stepper = guarded_stepper(guards, trainer)
    return [alarm for _ in train(trainer, range(1, num_steps + 1), tap, stepper) for alarm in stepper.alarms]


@pytest.fixture(scope="module")
def fault_free():
    return digest_of_all(train_job(JOB)[0].state().values())


def test_with_no_fault_the_guards_change_no_bit_and_accuse_nobody(fault_free):
    digest, alarms = guarded(
        ["qk-recompute", "residual-gain", "update-monitor", "loss-spike", "abft", "gradient-scaling", "gradient-spike"]
    )
    assert digest == fault_free and {alarm.outcome for alarm in alarms} <= {"repeated"}


@pytest.mark.parametrize(
    ("guard", "spec", "step", "place"),
    [
        ("qk-recompute", "site=layers.1.attention.key,bit=20", 20, "forward layers.1.attention"),
        ("abft", "site=layers.2.mlp.up,bit=30", 20, "forward layers.2.mlp"),
        ("residual-gain", "site=layers.1.mlp,kind=scale,factor=50,rate=1", 20, "forward layers.1.mlp"),
        ("update-monitor", "site=layers.1.mlp,phase=backward,kind=inf", 20, "backward layers.1.mlp"),
        (
            "gradient-spike",
            "site=layers.1.mlp,phase=backward,kind=scale,factor=1e3,rate=1",
            20,
            "backward layers.1.mlp",
        ),
        ("gradient-scaling", "site=head,kind=inf", 20, "forward head"),
        ("loss-spike", "site=head,kind=scale,factor=30,rate=1", 20, "forward head"),
        ("loss-spike", "site=head.weight,phase=update,kind=scale,factor=30,rate=1", 21, "update head.weight"),
    ],
)
def test_a_transient_fault_is_caught_placed_and_undone(fault_free, guard, spec, step, place):
    digest, alarms = guarded([guard], f"{spec},step=20")
    (caught,) = (alarm for alarm in alarms if alarm.outcome == "corruption")
    assert (caught.step, caught.fault_step, caught.rank, f"{caught.phase} {caught.site}") == (step, 20, 0, place)
    assert digest == fault_free


def test_a_spike_that_repeats_is_skipped_and_accuses_nobody():
    digest, (alarm,) = guarded(["loss-spike"], "site=head,kind=nan,step=22,persistent=true")
    assert (alarm.outcome, alarm.rank) == ("skipped", None)
    trainer = trainer_for(JOB)
    list(train(trainer, range(1, 22), NO_TAP))
    assert digest == digest_of_all(trainer.state().values())


def test_a_checksum_that_fails_every_time_is_not_put_down_to_the_data():
    injector = Injector(["site=layers.0.mlp.up,bit=30,persistent=true"], seed=0)
    (alarm,) = alarms_of(["abft"], injector, trainer_for(JOB))
    assert (alarm.outcome, alarm.rank) == ("unresolved", None)


def test_retries_are_bounded():
    injector = Injector(["site=layers.0.mlp.up,bit=30,probability=1"], seed=0)
    (alarm,) = alarms_of(["abft"], injector, trainer_for(JOB))
    assert alarm.outcome == "unresolved" and set(injector._attempts[1].values()) == {MAX_ATTEMPTS}


@given(
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.tuples(*[st.sampled_from([1, 3, 64, 700])] * 2),
    st.sampled_from([1e-20, 1e-3, 1, 1e12]),
    st.sampled_from([torch.randn, torch.rand, torch.ones]),
    st.sampled_from([None, 1, -1]),
)
def test_the_checksum_passes_every_sound_matmul_and_fails_a_gross_error(dtype, shape, scale, fill, sign):
    torch.manual_seed(0)
    inputs, weight = (fill(5, shape[1]) * scale).to(dtype), (fill(*shape) * 1.1).to(dtype)
    product = nn.functional.linear(inputs, weight)
    bias = sign and sign * product[0]
    outputs = nn.functional.linear(inputs, weight, bias)
    assert not fails_checksum(inputs, weight, outputs, bias)
    outputs[2, 0] = 60 * product.abs().max() * shape[0] ** 0.5
    assert fails_checksum(inputs, weight, outputs, bias)


def test_the_scale_sets_the_top_exponent_bit_and_leaves_room():
    assert best_power([torch.full((9,), 2.0**-20)]) >= 21 and best_power([torch.tensor([2.0**-20, 2.0**58])]) <= 2


def test_a_shadow_replica_finds_a_fault_on_either_of_the_two_and_changes_no_bit(tmp_path):
    job = {"kind": RunKind.TRAIN, "tp": 2, "dp": 2, "steps": 3}
    faults = "site=layers.1.mlp,step=1,rank=3,bit=20", "site=layers.2.mlp,phase=backward,step=3,rank=4,bit=20"
    run = run_job(tmp_path / "a", *faults, guard=["shadow-replica", "loss-spike", "residual-gain"], **job)
    plain = run_job(tmp_path / "b", **job)
    alarms = [(each["step"], each["outcome"], each["rank"], each["site"]) for each in run.result["alarms"]]
    assert alarms == [(1, "corruption", 3, "layers.1.mlp"), (3, "corruption", 4, "layers.2.mlp")]
    assert (run.code, run.digests) == (0, plain.digests) and "pair this node" in run.stdout.splitlines()[0]
    assert run.result["workers"]["reference"]["losses"] == plain.result["workers"]["reference"]["losses"]


def test_a_skipped_batch_whose_loss_is_not_finite_does_not_end_the_run(tmp_path):
    run = run_job(
        tmp_path, "site=head,kind=nan,step=2,persistent=true", kind=RunKind.TRAIN, guard=["loss-spike"], steps=3
    )
    assert (run.code, run.result["steps"], run.result["alarms"][0]["outcome"]) == (0, 3, "skipped")


def test_a_spare_agrees_with_the_others_on_a_fault_in_the_update(tmp_path):
    faults = "site=head.weight,phase=update,step=2,rank=0,bit=0", "site=head,kind=nan,step=3,persistent=true"
    run = run_job(tmp_path, *faults, kind=RunKind.TRAIN, guard=["shadow-replica", "loss-spike"], steps=4)
    (alarm,) = (each for each in run.result["alarms"] if each["guard"] == "loss-spike" and each["step"] == 3)
    assert (alarm["outcome"], alarm["fault_step"], alarm["phase"]) == ("corruption", 2, "update")


def test_a_gradient_that_is_not_finite_each_time_is_never_applied():
    digest, (*_, alarm) = guarded(
        ["gradient-spike"], "site=layers.1.mlp,phase=backward,kind=nan,step=22,persistent=true"
    )
    trainer = trainer_for(JOB)
    list(train(trainer, range(1, 22), NO_TAP))
    assert (alarm.step, alarm.outcome, digest) == (22, "skipped", digest_of_all(trainer.state().values()))


def test_a_checkpoint_holds_what_the_guards_have_learned(tmp_path):
    def start():
        trainer = trainer_for(JOB)
        stepper = guarded_stepper(list(GUARDS), trainer)
        return trainer, stepper, Checkpoints(tmp_path, "rank0", trainer, stepper)

    def finish(trainer, stepper):
        spike = Injector(["site=head,kind=scale,factor=30,rate=1,step=20,persistent=true"], seed=0)
        alarms = [x for _ in train(trainer, range(19, 22), spike, stepper) for x in stepper.alarms]
        return alarms, stepper.memory(), digest_of_all(trainer.state().values())

    (*first, saving), (*resumed, loading) = start(), start()
    list(train(first[0], range(1, 19), NO_TAP, first[1]))
    loading.restore(18, saving.save(18, keep=0))
    (alarms, *_) = expected = finish(*first)
    assert finish(*resumed) == expected and ("loss-spike", "skipped") in {(x.guard, x.outcome) for x in alarms}
