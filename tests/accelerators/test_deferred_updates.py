"""On an accelerator, param-sync and drift read an update's digests together with the next step's."""

import pytest

from pairing.builtin.trainer import Trainer
from tests.support.devices import needs_gpu, synchronizations
from tests.support.memory import run_job

pytestmark = needs_gpu
JOB = {"dp": 2, "steps": 6, "device": "auto", "init": "random"}


@pytest.mark.parametrize("mode", [pytest.param("param-sync", marks=pytest.mark.extended), "drift"])
def test_each_side_of_a_healthy_pair_waits_for_its_device_once_a_step(mode, model, tmp_path):
    def waits(steps):
        with synchronizations() as count:
            assert run_job(tmp_path / str(steps), mode=mode, model=model, **JOB | {"steps": steps, "dp": 1}).code == 0
            return count()

    waits(1)
    assert waits(5) - waits(3) == 2 * 2


@pytest.mark.extended
def test_a_wrong_update_that_is_read_late_is_still_seen_alone(model, tmp_path):
    faults = [f"site=head.weight,phase=update,step={step},rank=1,kind=scale,factor=2,rate=1" for step in (2, 4, 6)]
    faults += ["site=layers.0.mlp,step=3,rank=0,bit=22"]  # In the step that is computed again.
    run = run_job(tmp_path, *faults, mode="param-sync", checkpoint_every=4, model=model, **JOB)
    assert (run.code, run.first) == (11, (2, 1, "update", "head.weight")), run.stdout
    steps = run.events("step")[1:]
    assert [sum(tally.tensors for tally in step.mismatched) for step in steps if step.step != 3] == [0, 1, 1, 0, 1]
    assert [step.step for step in steps if step.noise_to_signal] == [3]
    reference, suspect = run.result["workers"].values()
    assert reference["losses"][3:] == suspect["losses"][3:] and len(run.digests) == 1
    (saved,) = run.events("checkpointed")
    assert len(set(saved.digests.values())) == 1


def test_a_crash_is_put_in_the_step_after_the_one_whose_update_is_unread(model, tmp_path, monkeypatch):
    def compute(trainer, step, tap, compute=Trainer.compute):
        if step == 3:
            raise MemoryError
        return compute(trainer, step, tap)

    monkeypatch.setattr(Trainer, "compute", compute)
    run = run_job(tmp_path, mode="drift", model=model, **JOB)
    assert run.code == 14 and run.result["reason"].endswith("also failed in step 3.")
