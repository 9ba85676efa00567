"""Causes that are named from the state that the runs recorded, and what is seen beyond the optimizer."""

import sys

import pytest

from pairing.check.reruns import Reruns
from pairing.errors import UsageError
from tests.support.programs import SCRIPTS
from tests.support.scripts import line_at

TRAINER = ("--", sys.executable, SCRIPTS / "trainer.py")
VARIED = ("--vary", "VARIED=a,b")


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        ("no-model", "model-state", "the initial ones, so none were loaded"),
        ("no-optimizer", "optimizer-state", "step, exp_avg, exp_avg_sq for 0.weight was not loaded"),
        ("swapped", "optimizer-state", "is another parameter's: 0.weight's"),
        ("no-schedule", "hyperparameter", "lr is 0.02 in the new run, and 0.05 in the trace"),
        ("no-scaler", "hyperparameter", "the loss scale is 4.0 in the new run, and 8.0 in the trace"),
        ("no-buffer", "model-state", "the buffer gain differs"),
        ("no-position", "data-position", "at step 4, the new run has step 1's batch"),
        ("extra-draw", "generator-state", "the new run is one draw ahead"),
    ],
)
def test_what_a_resume_did_not_restore_is_named_and_no_hardware_is_suspected(command_here, mistake, kind, words):
    command_here("record", "--trace", "t", *TRAINER, out="whole")
    run = command_here("verify", "--trace", "t", "--step-offset", "3", *TRAINER, "resume", mistake)
    assert (run.code, run.result["cause"]["kind"]) == (10, kind) and words in run.result["reason"], run.stdout
    assert "healthy" not in run.stdout


def test_the_step_offset_is_found_and_losses_are_without_their_scale(command_here):
    whole = command_here("record", "--trace", "t", *TRAINER, out="whole")
    printed = list(map(float, (whole.folder / "logs/launch-1.log").read_text().split()))
    assert whole.result["workers"]["reference"]["losses"] == printed
    run = command_here("verify", "--trace", "t", "--step-offset", "Auto", *TRAINER, "resume")
    assert run.code == 0 and "auto found step 3" in run.stdout and not run.result["warnings"]
    assert "resumes exactly, after step 3" in run.stdout.splitlines()[0]
    early = command_here("verify", "--trace", "t", "--step-offset", "2", *TRAINER, "resume", out="early")
    assert early.code == 10 and "the weights are those of step 3" in early.result["reason"]
    with pytest.raises(UsageError, match="or auto"):
        command_here("verify", "--trace", "t", "--step-offset", "-1", *TRAINER)


@pytest.mark.parametrize(
    ("habit", "options", "kind", "line"),
    [
        ("evaluation", VARIED, "generator-state", "randperm"),
        ("reordered", VARIED, "arrival-order", None),
        ("recomputed", VARIED, "recomputation", None),
        ("clock", (), "clock-seed", "datetime.now()"),
        ("noisy-average", (), "unseeded-python", "random.random()"),
        ("thread", (), "unseeded-numpy", "numpy.random.rand(2)"),
        ("safetensors", (), "unseeded-numpy", "numpy.random.rand(2)"),
        pytest.param("checkpoint", (), "unseeded-numpy", "numpy.random.rand(2)", marks=pytest.mark.slow),
        ("score", ("--compare", "score.json"), "unseeded-numpy", "numpy.random.rand(2)"),
    ],
)
def test_a_cause_is_confirmed_with_its_line(command_here, habit, options, kind, line):
    run = command_here("check", *options, *TRAINER, habit)
    assert (run.code, [(each["kind"], each["confirmed"]) for each in run.result["causes"]]) == (10, [(kind, True)]), (
        run.stdout
    )
    assert not line or line in line_at(run.result["first_divergence"]["source"])
    assert "directory" not in run.stdout and "rerun 2: " in run.stderr
    assert run.launches == 4 or not kind.startswith("unseeded")


@pytest.mark.parametrize(
    ("habit", "kind", "line"),
    [
        ("score", "files-differ", "score.tmp"),
        ("cache", "reads-earlier-run", "numpy.load"),
        ("listing", "unsorted-listing", "os.listdir"),
        ("sorted-later", None, None),
        ("log", None, None),
    ],
)
def test_what_is_allowed_is_still_warned_of_and_strict_makes_that_a_failure(command_here, tmp_path, habit, kind, line):
    for name in "0123":
        (tmp_path / "shards" / name).mkdir(parents=True)
    run = command_here("check", "--strict", *(("--allow", kind) if kind else ()), *TRAINER, habit)
    assert (run.code, [each["kind"] for each in run.result["warnings"]]) == ((10, [kind]) if kind else (0, [])), (
        run.stdout
    )
    assert all(line in line_at(each["source"]) for each in run.result["warnings"])
    assert ("nothing to fix" in run.stdout) == (kind is None)


def test_a_file_that_is_compared_must_be_written_and_is_compared_at_each_verify(command_here, tmp_path):
    (tmp_path / "score.json").write_text("left from before")
    with pytest.raises(UsageError, match="did not write that file"):
        command_here("check", "--compare", "score.json", *TRAINER, out="stale")
    command_here("record", "--trace", "plain", *TRAINER, "score", out="one")
    command_here("record", "--trace", "strict", "--compare", "score.json", *TRAINER, "score", out="two")
    warned, failed = (
        command_here("verify", "--trace", each, *TRAINER, "score", out=f"of-{each}") for each in ("plain", "strict")
    )
    assert (
        (warned.code, failed.code) == (0, 10)
        and "files-differ" in warned.stdout
        and "saved score.json" in failed.stdout
    )


def test_an_interrupted_search_prints_what_it_learned_and_no_guess_heads_it(command_here, monkeypatch):
    def launch(reruns, *args, launch=Reruns.launch, **kwargs):
        if reruns.count == 2:
            raise KeyboardInterrupt
        return launch(reruns, *args, **kwargs)

    monkeypatch.setattr(Reruns, "launch", launch)
    run = command_here("check", "--", sys.executable, SCRIPTS / "flawed.py", "data")
    assert (
        run.code == 10
        and "interrupted" in run.result["reason"]
        and "default_rng" in line_at(run.result["first_divergence"]["source"])
    )
    assert "no cause is confirmed" in run.stdout.splitlines()[0]
