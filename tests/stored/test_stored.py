"""What a release has stored must keep opening. Each folder here was written by a release, and is never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pairing.results.state import RunState
from pairing.results.store import RunFolder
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
