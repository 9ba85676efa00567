"""On an accelerator, param-sync and drift read an update's digests together with the next step's."""

from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import QUICK, inject, pairing

JOB = (*QUICK, "--dp", "2", "--steps", "6")


@pytest.fixture
def accelerator(tmp_path):
    (tmp_path / "waits").mkdir()
    return {"PYTHONPATH": str(Path(__file__).parent / "scripts/accelerator"), "WAITS": str(tmp_path / "waits")}


def test_a_healthy_pair_waits_for_its_device_once_a_step(accelerator, tmp_path):
    run = pairing("run", *JOB, "--mode", "drift", out=tmp_path / "run", env=accelerator)
    assert (run.code, run.result["steps"]) == (0, 6)
    # Besides, once for the initial weights and once for the last update.
    assert Counter(len(path.read_text()) for path in (tmp_path / "waits").iterdir()) == {6 + 2: 4}


def test_a_wrong_update_that_is_read_late_is_still_seen_alone(accelerator, tmp_path):
    faults = inject(
        *(f"site=head.weight,phase=update,step={step},rank=1,kind=scale,factor=2,rate=1" for step in (2, 4, 6))
    )
    faults += inject("site=layers.1.mlp,step=3,rank=0,bit=22")  # In the step that is computed again.
    job = (*JOB, "--mode", "param-sync", "--checkpoint-every", "4")
    run = pairing("run", *job, *faults, out=tmp_path / "run", env=accelerator)
    assert (run.code, run.place) == (11, (2, 1, "update", "head.weight"))
    steps = run.events("step")[1:]
    assert [sum(tally.tensors for tally in step.mismatched) for step in steps if step.step != 3] == [0, 1, 1, 0, 1]
    assert [step.step for step in steps if step.noise_to_signal] == [3]
    reference, suspect = run.result["workers"].values()
    assert reference["losses"][3:] == suspect["losses"][3:] and len(run.digests) == 1
    (saved,) = run.events("checkpointed")
    assert len(set(saved.digests.values())) == 1


def test_a_crash_is_put_in_the_step_after_the_one_whose_update_is_unread(accelerator, tmp_path):
    run = pairing("run", *JOB, "--mode", "drift", out=tmp_path / "run", env=accelerator | {"FAIL_AT_STEP": "3"})
    assert run.code == 14 and run.result["reason"].endswith("also failed in step 3.")
