"""What a release has stored must keep opening. Each folder here was written by a release, and is never rewritten."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pairing.report.result import result_json
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.workload.checkpoint import Checkpoints
from tests.support.commands import pairing
from tests.support.training import trainer_for


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name, autouse=True)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def test_a_run_folder_gives_its_result_again():
    then, now = json.loads(Path("run/result.json").read_text()), pairing("status", "run", "--json")
    assert now.code == 11 and json.loads(now.stdout).items() >= then.items()
    assert pairing("report", "run", "--bundle").code == 0 and Path("run/bundle.zip").exists()


def test_a_checkpoint_is_restored():
    state = RunState.of(RunFolder(Path("run")).events())
    trainer, saved = trainer_for(state.job), state.checkpoint
    Checkpoints(Path("run/checkpoints"), "suspect-rank0", trainer).restore(saved.step, saved.digests["suspect"][0])
    on_disk = load_file("run/checkpoints/suspect-rank0-step2.safetensors")
    assert all(tensor.equal(on_disk[name]) for name, tensor in trainer.state().items())


def test_a_trace_is_verified_to_its_end():
    run = pairing("verify", "--trace", "job.trace", out=Path("verified"))
    recorded, here = (side["environment"] for side in run.result["workers"].values())
    # Other processors and other versions of torch may give other bits.
    assert run.result["steps"] == 3 and (run.code == 0 or recorded != here)


# What each folder's own events show to be wrong.
CORRECTED = {
    "script-input": {"verdict": "diverged", "culprit": None},
    "reduced": {"culprit": {"role": "suspect", "host": "vm", "rank": None, "device": None, "identity": None}},
}


def test_every_kind_of_run_keeps_its_result_and_gains_no_warning():
    folders = sorted(Path("runs").iterdir())
    assert len(folders) == 9
    for folder in folders:
        then = json.loads((folder / "result.json").read_text()) | CORRECTED.get(folder.name, {})
        now = json.loads(result_json(RunState.of(RunFolder(folder).events())))
        assert now.items() >= (then | {"reason": now["reason"], "warnings": []}).items(), folder


def test_a_scripts_trace_matches_though_it_names_no_packages_and_no_machine():
    run = pairing("verify", "--trace", "script.trace", "--", sys.executable, "train.py", out=Path("verified"))
    recorded, here = (side["environment"] for side in run.result["workers"].values())
    assert "numpy" in here.keys() - recorded.keys() and "numpy" not in run.stdout and not run.result["warnings"]
    assert run.result["steps"] == 3 and (run.code == 0 or any(here[name] != recorded[name] for name in recorded))
